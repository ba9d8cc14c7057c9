// What the command prints, writes and returns.
#include <nlohmann/json.hpp>
#include <numeric>

#include "run_command.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;
using checkpoint::SafetensorsFile;
using checkpoint::Shape;
using checkpoint::zeros;
using Json = nlohmann::json;

std::string model(const std::string& name) {
  return source_dir() / "configs/models" / (name + ".yaml");
}
std::string mixtral() { return model("mixtral-8x7b"); }

// The script gets the command as $0.
Finished in_shell(const std::string& script, Words words) {
  words.insert(words.begin(), {"sh", "-c", script, command_path()});
  return run(words);
}

TEST_CASE("--help and --version succeed, on standard output") {
  CHECK(answer({"--version"}).starts_with("moe-router 0."));
  for (const char* name : {"route", "info", "backends", "bench"}) {
    check_holds(answer({"--help"}), name);
    check_holds(answer({name, "--help"}), "--set");
  }
}

TEST_CASE("a wrong call exits 2 and names what is wrong") {
  const std::vector<std::pair<Words, std::string>> calls{
      {{}, "Usage"},
      {{"rout"}, "rout"},
      {{"info"}, "CONFIG"},
      {{"info", mixtral(), "--jsn"}, "--jsn"},
      {{"info", mixtral(), "--set", "threads"}, "KEY=VALUE"},
      {{"info", mixtral(), "--device", ""}, "--device"},
      {{"route", mixtral()}, "INPUT or --random"},
      {{"route", mixtral(), "in", "--random", "1"}, "INPUT or --random"},
      {{"route", mixtral(), "in", "--dtype", "f32"}, "go with --random"},
      {{"route", mixtral(), "--random", "1e3"}, "--random is '1e3'"},
      {{"route", mixtral(), "--random", "1", "--emit", "packed,load"}, "--emit is 'load'"},
      {{"bench", mixtral(), "--tokens", "1,,2"}, "--tokens is ''"},
      {{"bench", mixtral(), "--tokens", "0"}, "--tokens is '0'"},
      {{"bench", mixtral(), "--dtype", "f8"}, "bf16, f16, f32"},
      {{"bench", mixtral(), "--seconds", "nan"}, "--seconds"},
  };
  for (const auto& [words, message] : calls) check_fails(moe_router(words), 2, message);
}

TEST_CASE("a refusal exits 1, with no raw control character") {
  check_fails(moe_router({"info", "absent\x1b[2J.yaml"}), 1, "absent\\x1b[2J.yaml: cannot read it");
  check_fails(moe_router({"info", mixtral(), "--set", "top_k=1"}), 1, "routing.top_k");
  check_fails(moe_router({"info", mixtral(), "--device", "abacus"}), 1, "abacus");
  check_fails(in_shell(R"("$0" info "$1" >/dev/full)", {mixtral()}), 1, "cannot write");
}

TEST_CASE("info gives every routing key and the backend, after --with and --set") {
  const Json info = Json::parse(answer(
      {"info", "--set", "routing.top_k=3", "--set", "backend_options.max_isa=scalar",
       model("kimi-k2"), "--with", source_dir() / "configs/devices/cpu_generic.yaml", "--json"}));
  CHECK(info["routing"].size() == 16);
  CHECK(info["routing"]["top_k"] == 3);
  CHECK(info["routing"]["routed_scaling_factor"] == 2.827);
  CHECK(info["backend"]["name"] == "cpu_generic");
  CHECK(info["backend"]["isa"] == "scalar");
  check_holds(answer({"info", mixtral()}), "\n  why: ");
}

TEST_CASE("--backend takes a list, or a path that YAML would misread") {
  TempDir folder;
  const fs::path plugin = folder.write("a: #b, 'c'/x", "").replace_filename("plugin.so");
  fs::copy_file(build_dir() / "lib/moe_router/libmoe_router_cpu_generic.so", plugin);
  check_holds(answer({"info", mixtral(), "--backend", plugin}), plugin);
  check_holds(answer({"info", mixtral(), "--backend", "absent,cpu_generic"}), "name: cpu_generic");
}

TEST_CASE("backends lists plugins, and with --probe says which can run") {
  TempDir folder;
  folder.write("libmoe_router_broken.so", "not a library");
  Words words{"backends", "--set", "plugin_dirs=" + folder.path().string()};
  check_holds(answer(words), "libmoe_router_broken.so");
  words.emplace_back("--probe");
  check_holds(answer(words), "cannot run here: ");
  check_holds(answer(words), "can run here, on cpu");
}

TEST_CASE("route without --output shows the backend, the routes, the load and the time") {
  const std::string shown =
      answer({"route", model("deepseek-v3"), "--random", "100", "--backend", "cpu_generic"});
  for (const char* part : {"Backend  cpu_generic (", "8 of 256 experts", "token 3", "800 picks",
                           "240-255  #", "ns per token"}) {
    check_holds(shown, part);
  }
  check_holds(answer({"route", mixtral(), "--random", "0"}), "0 random tokens");
}

TEST_CASE("the load that route shows leaves out padding and shared experts") {
  const TempDir folder;
  checkpoint::Tensors inputs{{"logits", zeros(MOER_F16, {5, 8})},
                             {"num_valid_tokens", zeros(MOER_I64, {})}};
  inputs["num_valid_tokens"].bytes[0] = std::byte{3};
  checkpoint::write_safetensors(folder.path() / "in", inputs);
  check_holds(answer({"route", mixtral(), folder.path() / "in", "--set",
                      "routing={padding_id: 0, num_fused_shared_experts: 1}"}),
              "6 picks, 0.8 per expert; the most is 3 (expert 0), and 6 idle");
}

TEST_CASE("--random follows its seed, and the outputs have the types and shapes asked for") {
  const TempDir folder;
  const std::string out = folder.path() / "out";
  const auto routed = [&](const char* seed) {
    CHECK(answer({"route", mixtral(), "--random", "50", "--hidden", "33", "--dtype", "f16",
                  "--seed", seed, "--ids-dtype", "i64", "--emit", "logits,expert_load", "-o", out})
              .empty());
    return read_file(out);
  };
  const std::string first = routed("1");
  CHECK(routed("1") == first);
  CHECK(routed("2") != first);
  const SafetensorsFile file(out);
  CHECK(file.read("ids").dtype == MOER_I64);
  CHECK(file.read("logits").shape == Shape{50, 8});
  const std::vector<int32_t> load = elements<int32_t>(file.read("expert_load"));
  CHECK(std::accumulate(load.begin(), load.end(), 0) == 100);
}

TEST_CASE("a failed run leaves an existing output as it was") {
  TempDir folder;
  const std::string out = folder.write("out/routes", "precious");
  const std::string in = folder.path() / "in";
  const std::vector<std::pair<checkpoint::Tensors, std::string>> wrong{
      {{}, "neither logits nor hidden_states"},
      {{{"logits", zeros(MOER_F32, {2, 3, 8})}}, "logits has shape [2, 3, 8]"},
      {{{"logits", zeros(MOER_F32, {8})}}, "logits"},
      {{{"logits", zeros(MOER_F32, {int64_t{1} << 50, 0})}}, "logits"},
      {{{"logits", zeros(MOER_I32, {2, 8})}}, "logits"},
      {{{"hidden_states", zeros(MOER_F32, {2, 4})}}, "no gate_weight"},
      {{{"logits", zeros(MOER_F32, {2, 8})}, {"gate_bias", zeros(MOER_F32, {8})}}, "gate_bias"},
      {{{"logits", zeros(MOER_F32, {2, 8})}, {"gate_weight", zeros(MOER_F32, {8, 4})}}, "gate"},
      {{{"logit\x1b", zeros(MOER_F32, {2, 8})}}, "'logit\\x1b'; the nearest known name is logits"},
  };
  for (const auto& [inputs, message] : wrong) {
    checkpoint::write_safetensors(in, inputs);
    check_fails(moe_router({"route", mixtral(), in, "--output", out}), 1, message);
  }
  check_fails(
      in_shell(R"(ulimit -f 4; exec "$0" route "$1" --random 4096 -o "$2")", {mixtral(), out}), 1,
      "cannot write it");
  check_fails(moe_router({"route", mixtral(), out, "--output", out}), 2, "would overwrite");
  CHECK(read_file(out) == "precious");
  CHECK(std::distance(fs::directory_iterator(folder.path() / "out"), {}) == 1);
}

TEST_CASE("route writes into a pipe rather than replace it") {
  const Finished done =
      in_shell(R"("$0" route "$1" --random 2 --output /dev/stdout | cat)", {mixtral()});
  check_holds(done.out, R"("ids":{"dtype":"I32","shape":[2, 2])");
}

TEST_CASE("bench reports each size, and no progress off a terminal") {
  const Json points = Json::parse(answer(
      {"bench", mixtral(), "--tokens", "1,9000", "--hidden", "16", "--seconds", "0.01", "--json"}));
  REQUIRE(points.size() == 2);
  CHECK(points[0]["tokens"] == 1);
  CHECK(points[1]["tokens"] == 9000);
  CHECK(points[1]["hidden"] == 16);
  CHECK(points[0]["microseconds"] > 0);
}

TEST_CASE("bench shows progress on a terminal") {
  if (run({"script", "--version"}).exit_code != 0) {
    return skip("progress on a terminal", "util-linux's script is not installed");
  }
  const Finished on_terminal = in_shell(
      R"(script -qec "'$0' bench '$1' --tokens 64 --seconds 0.01" /dev/null)", {mixtral()});
  check_holds(on_terminal.out, "Timing T = 64 (1 of 1)");
  check_holds(on_terminal.out, "us per call");
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // they reserve terabytes
TEST_CASE("files past the limits are refused within 256 MiB and 5 seconds of CPU time") {
  TempDir folder;
  std::string bomb = "x-a: &a [b]\n";
  for (char name = 'a'; name < 'z'; ++name) {
    const char next = static_cast<char>(name + 1);
    bomb += std::string{'x', '-', next, ':', ' ', '&', next, ' ', '['};
    for (int i = 0; i < 9; ++i) bomb += std::string{'*', name, ','};
    bomb += "]\n";
  }
  const auto huge = [&](const char* name) {
    fs::path path = folder.write(name, std::string("\0\0\0\x20\0\0\0\0{", 9));
    fs::resize_file(path, uint64_t{1} << 36);
    return path;
  };
  const std::vector<std::pair<Words, std::string>> calls{
      {{"info", folder.write("bomb.yaml", bomb)}, "aliases"},
      {{"info", folder.write("deep.yaml", std::string(250'000, '['))}, "nested"},
      {{"info", folder.write("deep.json", "{\"a\":" + std::string(8'000'000, '['))}, "nested"},
      {{"info", huge("huge.yaml")}, "too large"},
      {{"info", huge("huge.json")}, "too large"},
      {{"route", mixtral(), huge("huge.safetensors")}, "too large"},
  };
  for (const auto& [words, message] : calls) {
    check_fails(in_shell(R"(ulimit -v 262144; ulimit -t 5; exec "$0" "$@")", words), 1, message);
  }
}
#endif

}  // namespace
}  // namespace moe_router::test
