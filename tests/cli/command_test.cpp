// What the command prints, writes and returns.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <numeric>

#include "moe_router/kit/settings.hpp"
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
      {{"route", mixtral(), "in", "--dtype", "f32"}, "requires --random"},
      {{"route", mixtral(), "--random", "1e3"}, "--random is '1e3'"},
      {{"route", mixtral(), "--random", "1", "--emit", "packed,load"}, "--emit is 'load'"},
      {{"route", mixtral(), "--random", "1", "--block-size", "4"}, "requires --plan"},
      {{"route", mixtral(), "--random", "1", "--plan", "--block-size", "0"}, "--block-size is '0'"},
      {{"route", mixtral(), "--random", "1", "--plan", "--empty-slots", "last"}, "drop, first"},
      {{"bench", mixtral(), "--empty-slots", "first"}, "requires --stage"},
      {{"bench", mixtral(), "--in-place"}, "requires --hidden"},
      {{"paths", "share"}, "include, lib, cmake, pkgconfig"},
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
  check_fails(moe_router({"route", mixtral(), "--random", "1", "--emit", "dropped_weight"}), 1,
              "dropped_weight needs expert_map in the input");
  check_fails(moe_router({"info", mixtral(), "--device", "abacus"}), 1, "abacus");
  check_fails(in_shell(R"("$0" info "$1" >/dev/full)", {mixtral()}), 1, "cannot write");
}

TEST_CASE("info gives every routing key and the backend, after --with and --set") {
  const Json info = Json::parse(answer(
      {"info", "--set", "routing.top_k=3", "--set", "backend_options.max_isa=scalar",
       model("kimi-k2"), "--with", source_dir() / "configs/devices/cpu_generic.yaml", "--json"}));
  CHECK(info["routing"].size() == kit::kSettings.size());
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
  const fs::path listed = folder.path() / "#b: c.so";
  fs::copy_file(plugin, listed);
  check_holds(answer({"info", mixtral(), "--backend", "absent, " + listed.string()}), listed);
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

TEST_CASE("an input of several MiB is routed whole") {
  const TempDir folder;
  constexpr int64_t kTokens = 150'000;
  checkpoint::Tensors inputs{{"logits", zeros(MOER_F32, {kTokens, 8})}};
  std::vector<int32_t> wanted(kTokens);
  for (int64_t token = 0; token < kTokens; ++token) {
    wanted[token] = static_cast<int32_t>(token % 7);
    inputs["logits"].bytes[(token * 8 + wanted[token]) * 4 + 3] = std::byte{0x40};  // 2.0
  }
  checkpoint::write_safetensors(folder.path() / "in", inputs);
  answer({"route", mixtral(), folder.path() / "in", "--set", "routing.top_k=1", "-o",
          folder.path() / "out"});
  CHECK(elements<int32_t>(SafetensorsFile(folder.path() / "out").read("ids")) == wanted);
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

TEST_CASE("a seed gives the random input that it gave in release 0.1.0") {
  check_holds(answer({"route", "deepseek-v3", "--random", "1", "--seed", "3", "--hidden", "5"}),
              "169:0.334  162:0.297   77:0.297  187:0.318  200:0.310  188:0.320  122:0.315");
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

TEST_CASE("route overwrites no config, plugin or library that it reads, under any name") {
  TempDir folder;
  const fs::path model = folder.write("model/config.json", R"({"model_type": "mixtral"})");
  const fs::path config = folder.write("router.yaml", "model: model");
  const fs::path device = folder.write("device.yaml", "threads: 1");
  const fs::path damaged = folder.write("plugins/libmoe_router_damaged.so", "not a library");
  const fs::path unfit = folder.write("unfit.so", "not a library");
  const fs::path plugin = folder.path() / "plugin.so";
  fs::copy_file(build_dir() / "lib/moe_router/libmoe_router_cpu_generic.so", plugin);
  const fs::path host = folder.path() / "libmoe_router.so.1";
  fs::copy_file(build_dir() / "lib" / host.filename(), host);
  const std::string route = R"(cd "$1" && LD_LIBRARY_PATH="$1" "$0" route router.yaml --random 1 \
      --with device.yaml --set plugin_dirs=plugins --backend '[damaged, ./unfit.so, ./plugin.so]')";
  for (const fs::path& file : {model, config, device, damaged, unfit, plugin, host}) {
    const std::string before = read_file(file);
    for (const char* output : {R"( -o "$2")", R"( -o soft)", R"( -o hard)", R"( -o - >>"$2")"}) {
      const std::string links = R"(ln -sf "$2" "$1/soft" && ln -f "$2" "$1/hard" && )";
      check_fails(in_shell(links + route + output, {folder.path(), file}), 2, "would overwrite");
    }
    CHECK(read_file(file) == before);
  }
  const fs::path latin = folder.write("caf\xE9/config.json", read_file(model));
  check_fails(moe_router({"route", latin.parent_path(), "--random", "1", "-o", latin}), 1,
              "not UTF-8");
  folder.write("earlier", "routes");
  CHECK(in_shell(route + " -o earlier", {folder.path()}).exit_code == 0);
}

TEST_CASE("route writes into a pipe rather than replace it") {
  const Finished done =
      in_shell(R"("$0" route "$1" --random 2 --output /dev/stdout | cat)", {mixtral()});
  check_holds(done.out, R"("ids":{"dtype":"I32","shape":[2,2])");
}

TEST_CASE("--output - writes the file to standard output, after what is there") {
  const TempDir folder;
  const Finished done = in_shell(
      R"(cd "$2" && echo before >log && "$0" route "$1" --random 9 -o - >>log && "$0" route "$1" --random 9 -o file)",
      {mixtral(), folder.path()});
  REQUIRE_MESSAGE(done.exit_code == 0, done.err);
  CHECK(read_file(folder.path() / "log") == "before\n" + read_file(folder.path() / "file"));
  CHECK_FALSE(fs::exists(folder.path() / "-"));
  check_fails(in_shell(R"("$0" route "$1" --random 9 -o - >/dev/full)", {mixtral()}), 1,
              "standard output: cannot write it");
}

TEST_CASE("a signal during the write leaves the old output, and no partial file") {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    TempDir folder;
    const std::string out = folder.write("routes", "precious");
    const std::string command = command_path();
    const std::string config = mixtral();
    const pid_t child = fork();
    if (child == 0) {
      // The kernel sends the signal as the command makes its first file in the folder.
      const int watch = open(folder.path().c_str(), O_RDONLY);
      if (fcntl(watch, F_SETSIG, signal) != 0 || fcntl(watch, F_NOTIFY, DN_CREATE) != 0) _exit(99);
      std::signal(signal, SIG_DFL);
      execl(command.c_str(), "moe-router", "route", config.c_str(), "--random", "9", "-o",
            out.c_str(), nullptr);
      _exit(1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) == 99) {
      return skip("a signal during the write", "this kernel has no F_NOTIFY");
    }
    CHECK((WIFSIGNALED(status) && WTERMSIG(status) == signal));
    CHECK(read_file(out) == "precious");
    CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
  }
}

TEST_CASE("route saves or shows a plan of its ids") {
  const TempDir folder;
  checkpoint::Tensors inputs{{"logits", zeros(MOER_F16, {3, 8})},
                             {"num_valid_tokens", zeros(MOER_I32, {})}};
  inputs["num_valid_tokens"].bytes[0] = std::byte{2};
  checkpoint::write_safetensors(folder.path() / "in", inputs);
  Words words{"route",          mixtral(), folder.path() / "in", "--plan", "--block-size", "3",
              "--plan-experts", "2",       "--empty-slots",      "first"};
  check_holds(answer(words), "6 slots, 2 of them empty, fill 9 of 12 rows in blocks of 3");

  words.insert(words.end(), {"-o", folder.path() / "out"});
  answer(words);
  const SafetensorsFile file(folder.path() / "out");
  const auto saved = [&](const char* name) { return elements<int32_t>(file.read(name)); };
  CHECK(file.entries().size() == 8);
  CHECK(saved("ids") == std::vector{0, 1, 0, 1, -1, -1});
  CHECK(saved("sorted_slots") == std::vector{4, 5, 6, 0, 2, 6, 1, 3, 6, 6, 6, 6});
  CHECK(saved("block_experts") == std::vector{-1, 0, 1, -1});
  CHECK(saved("offsets") == std::vector{3, 6, 9});
  CHECK(file.read("slot_rows").shape == Shape{3, 2});
}

TEST_CASE("a gate has a row for each shared expert that weighs itself") {
  const TempDir folder;
  answer({"route", mixtral(), "--set",
          "routing={num_fused_shared_experts: 2, shared_weight_func: sigmoid}", "--random", "5",
          "--hidden", "7", "--emit", "logits", "-o", folder.path() / "out"});
  CHECK(SafetensorsFile(folder.path() / "out").read("logits").shape == Shape{5, 10});
}

TEST_CASE("the command finds a shipped config by its name, from any folder") {
  const Finished done = in_shell(R"(cd / && "$0" info deepseek-v3 --with cpu_generic --json)", {});
  REQUIRE_MESSAGE(done.exit_code == 0, done.err);
  CHECK(Json::parse(done.out)["routing"]["num_expert_group"] == 8);
}

TEST_CASE("paths refuses in a build tree, which has no such folders") {
  check_fails(moe_router({"paths"}), 1, "was not installed with the development files");
}

TEST_CASE("bench times a layer of experts in the format that it is given") {
  const Words words{"bench", mixtral(),   "--hidden", "64",     "--experts", "32",   "--tokens",
                    "1,9",   "--seconds", "0.01",     "--json", "--weights", "nvfp4"};
  const Json points = Json::parse(answer(words));
  REQUIRE(points.size() == 2);
  CHECK(points[1]["weights"] == "nvfp4");
  CHECK(points[1]["layer_microseconds"] > 0);
  CHECK(points[1]["experts_workspace_bytes"] >= points[0]["experts_workspace_bytes"]);
}

TEST_CASE("bench --stage times each part of the stage, and the whole") {
  Words words{"bench", mixtral(),  "--tokens", "5",          "--stage",   "24",  "--block-size",
              "4",     "--hidden", "16",       "--in-place", "--seconds", "0.01"};
  check_holds(answer(words), "whole stage");
  words.emplace_back("--json");
  const Json point = Json::parse(answer(words)).at(0);
  for (const std::string part : {"plan", "permute", "combine", "stage"}) {
    CHECK(point.at(part + "_microseconds") > 0);
  }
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

TEST_CASE("a wrong shape or type is refused from the header, before any data is read") {
  TempDir folder;
  // Of f32 or i32 zeros, which take no room on the disk.
  const auto sparse = [&](const std::string& name, const std::map<std::string, Shape>& shapes) {
    Json header;
    uint64_t end = 0;
    for (const auto& [tensor, shape] : shapes) {
      const uint64_t begin = std::exchange(end, end + *checkpoint::byte_size(4, shape));
      header[tensor] = {{"dtype", tensor == "forced_ids" ? "I32" : "F32"},
                        {"shape", shape},
                        {"data_offsets", {begin, end}}};
    }
    const uint64_t size = header.dump().size();
    const std::string start = std::string(reinterpret_cast<const char*>(&size), 8) + header.dump();
    const fs::path path = folder.write(name, start);
    fs::resize_file(path, start.size() + end);
    return path.string();
  };
  const auto refused = [&](const std::map<std::string, Shape>& shapes, Words words,
                           const std::string& message) {
    words.insert(words.begin(), {"route", words.empty() ? mixtral() : folder.path().string(),
                                 sparse("in", shapes)});
    check_fails(in_shell(R"(ulimit -v 262144; exec "$0" "$@")", words), 1, message);
  };
  constexpr int64_t kMany = int64_t{1} << 25;
  refused({{"hidden_states", {4096, 131072}}, {"gate_weight", {8, 131072}}}, {}, "65536");
  refused({{"hidden_states", {kMany, 8}}, {"gate_weight", {8, 9}}}, {}, "hidden_states");
  refused({{"logits", {kMany, 9}}}, {}, "logits");
  refused({{"logits", {2, kMany, 8}}}, {}, "two dimensions");
  refused({{"logits", {kMany, 8}}, {"forced_ids", {1, 2}}}, {}, "forced_ids");
  refused({{"logits", {kMany, 8}}, {"padding_mask", {kMany}}}, {}, "padding_mask");

  folder.write("config.json", R"({"model_type": "mixtral", "hidden_size": 33554432})");
  sparse("model.safetensors", {{"layers.0.mlp.gate.weight", {8, kMany}}});
  refused({{"logits", {kMany * 64, 8}}}, {"--plan"}, "the number of slots");
  refused({{"hidden_states", {1, kMany}}}, {"--layer", "0"}, "65536");
  refused({{"hidden_states", {kMany, 8}}}, {"--layer", "0"}, "hidden_states");
}
#endif

}  // namespace
}  // namespace moe_router::test
