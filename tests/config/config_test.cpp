// Settings, their limits, and how sources combine.
#include <nlohmann/json.hpp>
#include <random>

#include "config/samples.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;

const char* const kMixtral = R"({"model_type": "mixtral", "num_local_experts": 8,
    "num_experts_per_tok": 2, "hidden_size": 64, "num_hidden_layers": 4)";

std::string with(const std::string& lines) { return kRouting + lines; }

// The "config" member of a description.
nlohmann::json stated(const Config& config) {
  return nlohmann::json::parse(config.describe()).at("config");
}
std::string readable_part(const Config& config) { return stated(config).dump(); }

TEST_CASE("keys that are left out get the contract's defaults") {
  const moer_routing wanted{sizeof(moer_routing),
                            256,
                            8,
                            MOER_SCORING_SIGMOID,
                            1,
                            1e-20F,
                            0,
                            1,
                            1,
                            MOER_GROUP_SCORE_UNSET,
                            1,
                            0,
                            0,
                            1,
                            256,
                            MOER_REPLICA_ROW_MODULO,
                            -1,
                            MOER_BIAS_ON_SCORES,
                            MOER_SHARED_WEIGHT_CONSTANT,
                            0,
                            0};
  CHECK(same_bits(routing_of(kRouting), wanted));

  moer_routing filled = default_routing();
  check_holds(refusal_of([&] { (void)Config(filled).routing(); }), "missing num_experts");
  filled.num_experts = 256;
  filled.top_k = 8;
  filled.scoring_func = MOER_SCORING_SIGMOID;
  filled.renormalize = 1;
  CHECK(same_bits(Config(filled).routing(), wanted));
}

TEST_CASE("each routing key takes its limits and refuses what lies just past them") {
  struct Limits {
    std::string key;
    std::vector<std::string> good;
    std::vector<std::string> bad;
  };
  const std::vector<Limits> table{
      {"num_experts", {"8", "4096"}, {"0", "4097", "8.5", "4294967552", "many", "[8]", ""}},
      {"top_k", {"1", "64"}, {"0", "65", "-1", "true"}},
      {"scoring_func", {"softmax", "sqrtsoftplus", "none"}, {"relu", "1", "{}"}},
      {"renormalize", {"false", "0", "1"}, {"2", "maybe"}},
      {"renormalize_epsilon",
       {"0", "1e-20", "1"},
       {"-1", "9e-21", "1.0001", "1e-50", ".nan", "nan"}},
      {"routed_scaling_factor", {"1e-45", "1e4"}, {"0", "-1", "10001", "1e-46", "inf"}},
      {"logit_softcap", {"0", "1e-3", "1e4"}, {"9e-4", "10001", "-30", "1e-50"}},
      {"num_fused_shared_experts", {"0", "64"}, {"-1", "65"}},
      {"shared_expert_weight", {"-3.4e38", "0", "3.4e38"}, {"1e39", "1e999", "-.inf"}},
      {"num_physical_experts", {"256", "1048576"}, {"0", "255", "1048577"}},
      {"replica_choice", {"row_modulo", "row_hash"}, {"random"}},
      {"padding_id", {"-1", "0"}, {"-2", "1"}},
  };
  for (const Limits& row : table) {
    const auto resolve = [&](const std::string& value) {
      return Config().parse(kRouting).set("routing." + row.key, value).routing();
    };
    for (const std::string& value : row.good) CHECK_NOTHROW(resolve(value));
    for (const std::string& value : row.bad) {
      check_holds(refusal_of([&] { resolve(value); }), ": " + row.key + " ");
    }
  }
}

TEST_CASE("a wrong config gives the file, the line and what was wanted") {
  check_refused({
      {with("  num_expert_group: 3"),
       "router.yaml:6: num_expert_group 3 does not divide num_experts 256"},
      {with("  num_expert_group: 8"), "router.yaml:6: num_expert_group 8 needs group_score"},
      {with("  num_expert_group: 64"), ":6: topk_group 1 of 64 groups keeps 4 experts"},
      {with("\n  topk_group: 2"), ":7: topk_group 2 is more than num_expert_group 1"},
      {with("  top_k: 4"), ":6: the key 'top_k' is repeated; it is first set on line 3"},
      {with("  paddng_id: 0"), ":6: unknown key 'paddng_id'; the nearest known key is padding_id"},
      {with("  padding_id:\n"), ":6: padding_id is empty, wanted"},
      {with("padding_id: 0"), "it belongs under routing"},
      {with("  threads: 1"), "it belongs at the top level"},
      {with("threads: 0"), ":6: threads is '0', wanted a whole number from 1"},
      {with("device: cuda:x"), "device is 'cuda:x', wanted a device such as"},
      {with("device: ../cpu"), "device is '../cpu', wanted"},
      {with("backend: [auto, cuda]"), "auto, which must stand alone"},
      {with("backend: []"), "backend names none"},
      {with("backend_options: {a: [1]}"), "a is a list, wanted one word"},
      {with("uses:\n- packed\n- paked"), ":8: uses lists 'paked', wanted any of hidden_states"},
      {with("uses: [logits]"), "may always pass: leave it out, or write logits_out"},
      {with("layer: 3"), ":6: layer needs a model"},
      {with("model: absent"), ":6: model: cannot read"},
      {"routing: {top_k: 1}", "router.yaml: routing is missing num_experts"},
      {"device: cpu", "router.yaml: no routing settings"},
      {"routing: 5", "routing is '5', wanted lines of"},
  });
}

TEST_CASE("later sources override only the keys that they name, and null takes a key back") {
  Config config;
  config.parse(with("  padding_id: 0\nbackend_options: {a: 1, b: Yes}\nthreads: 2"));
  config.parse("routing: {top_k: 4}\nbackend_options: {c: 'no'}").set("backend_options.a", "null");
  config.set("threads", "null");
  CHECK(config.routing().top_k == 4);
  CHECK(config.routing().padding_id == 0);
  check_holds(config.describe(), R"("plugin_dirs":[],"backend_options":{"b":"true","c":"no"})");
  CHECK(config.set("routing.padding_id", "null").routing().padding_id == -1);
}

TEST_CASE("a change that fails leaves the config as it was") {
  Config config;
  const std::string before = config.parse(kRouting).describe();
  CHECK_THROWS(config.parse("device: cuda\nrouting: {top_k: 2, bad: 1}"));
  CHECK(config.describe() == before);
}

TEST_CASE("a struct is checked like a file") {
  moer_routing routing = routing_of(kRouting);
  routing.scoring_func = 9;
  check_holds(refusal_of([&] { return Config(routing); }), "scoring_func is 9, wanted one of");
  routing = routing_of(kRouting);
  routing.logit_softcap = std::numeric_limits<float>::quiet_NaN();
  check_holds(refusal_of([&] { return Config(routing); }), "logit_softcap is nan");
}

TEST_CASE("null pointers are refused") {
  moer_config* config = nullptr;
  REQUIRE(moer_config_create(&config, nullptr) == MOER_OK);
  moer_routing unsized{};
  for (const moer_status status :
       {moer_config_create(nullptr, nullptr), moer_config_load(config, nullptr, nullptr),
        moer_config_load(nullptr, "a.yaml", nullptr),
        moer_config_parse(config, nullptr, 1, nullptr, nullptr),
        moer_config_set(config, "threads", nullptr, nullptr),
        moer_config_set_routing(config, nullptr, nullptr),
        moer_config_routing(config, &unsized, nullptr),
        moer_config_describe(config, nullptr, nullptr)}) {
    CHECK(status == MOER_INVALID_ARGUMENT);
  }
  moer_config_destroy(config);
}

TEST_CASE("a description reads back to the same bits, with floats in their shortest form") {
  Config config;
  config.parse(
      with("  routed_scaling_factor: 2.827\ndevice: cuda:1\nthreads: 3\n"
           "backend: [mine, \"/a \\\"b\\\"\\e/c.so\"]\nuses: [token_ids, gate_bias, logits_out]\n"
           "plugin_dirs: /p\nbackend_options: {x: on, y: 'null'}"));
  check_holds(config.describe(), R"("routed_scaling_factor":2.827,)");
  check_holds(config.describe(),
              R"(["hidden_states","token_ids","token_to_experts","logits_out"])");
  CHECK(Config().parse(readable_part(config)).describe() == config.describe());

  std::mt19937 random(1);
  moer_routing routing = config.routing();
  for (int i = 0; i < 1000; ++i) {
    const uint32_t mask = i % 8 == 0 ? 0x807FFFFFU : 0xFF7FFFFFU;  // subnormal, or finite
    routing.shared_expert_weight =
        __builtin_bit_cast(float, static_cast<uint32_t>(random()) & mask);
    REQUIRE(same_bits(routing_of(readable_part(Config(routing))), routing));
  }
}

TEST_CASE("relative paths start at the file that holds them") {
  TempDir folder;
  folder.write("etc/m/config.json", kMixtral + std::string("}"));
  Config config(folder.write("etc/a.yaml", "plugin_dirs: [./p]\nbackend: b/c.so\nmodel: m"));
  const std::string etc = folder.path() / "etc";
  check_holds(config.add_plugin_dir("/added").describe(),
              R"("backend":[")" + etc + R"(/b/c.so"],"plugin_dirs":[")" + etc + R"(/p","/added"])");
  CHECK(config.routing().num_experts == 8);
}

TEST_CASE("`routing:` overrides a model, in whichever order they come") {
  const std::string model = kMixtral + std::string("}");
  for (const moer_routing& routing :
       {Config().parse_model(model).set("routing.top_k", "3").routing(),
        Config().set("routing.top_k", "3").parse_model(model).routing()}) {
    CHECK(routing.top_k == 3);
    CHECK(routing.num_experts == 8);
  }
  const moer_routing whole = routing_of(kRouting);
  CHECK(same_bits(Config().parse_model(model).set_routing(whole).routing(), whole));
}

TEST_CASE("each shipped device file combines with each shipped model file") {
  int pairs = 0;
  for (const auto& device : fs::directory_iterator(source_dir() / "configs/devices")) {
    check_holds(Config(device.path()).describe(), "\"device\"");
    for (const auto& model : fs::directory_iterator(source_dir() / "configs/models")) {
      CHECK(same_bits(Config(device.path()).load(model).routing(), Config(model.path()).routing()));
      ++pairs;
    }
  }
  CHECK(pairs >= 3 * 16);
}

TEST_CASE("a shipped config is found by its name, unless a file has that name") {
  for (const auto& file : fs::recursive_directory_iterator(source_dir() / "configs")) {
    if (!file.is_regular_file()) continue;
    const auto completed = [](const fs::path& path) {
      return Config().parse(kRouting).load(path).describe();
    };
    CHECK(completed(file.path().stem()) == completed(file.path()));
  }
  check_holds(refusal_of([] { return Config("deepseek-v33"); }), "The shipped configs are ");

  TempDir folder;
  folder.write("gpt-oss-20b", kRouting);
  const fs::path before = fs::current_path();
  fs::current_path(folder.path());
  CHECK(Config("gpt-oss-20b").routing().num_experts == 256);
  fs::current_path(before);
}

TEST_CASE("exact_gate is a boolean that a description holds only when it is stated") {
  Config config;
  CHECK(config.describe().find("exact_gate") == std::string::npos);
  check_holds(config.parse("exact_gate: yes").describe(), R"("exact_gate":true)");
  for (const char* off : {"false", "0"}) {
    config.set("exact_gate", "true").set("exact_gate", off);
    check_holds(config.describe(), R"("exact_gate":false)");
  }
  CHECK(config.set("exact_gate", "null").describe().find("exact_gate") == std::string::npos);
  check_refused({{"exact_gate: maybe", "exact_gate is 'maybe', wanted true or false"},
                 {"exact_gate:", "exact_gate is empty"},
                 {"routing: {exact_gate: true}", "it belongs at the top level"}});
}

TEST_CASE("the adapters' flags are described whenever they are stated") {
  for (const std::string key : {"always_route", "replace_experts"}) {
    Config config;
    CHECK(stated(config.set(key, "no"))[key] == false);
    CHECK(stated(config.set(key, "1"))[key] == true);
    CHECK_FALSE(stated(config.set(key, "null")).contains(key));
    check_refused({{key + ": maybe", "wanted true or false"}});
  }
}

TEST_CASE("gate_scale is the model's unless it is stated") {
  Config config;
  CHECK_FALSE(stated(config.parse_model(kMixtral + std::string("}"))).contains("gate_scale"));
  config.parse_model(R"({"model_type": "muse_spark_text", "output_multiplier": 0.125})");
  CHECK(stated(config)["gate_scale"] == 0.125);
  CHECK(stated(config.set("gate_scale", "1"))["gate_scale"] == 1);
  CHECK(stated(config.set("gate_scale", "null"))["gate_scale"] == 0.125);
  check_refused({{"gate_scale: 0,5", "decimal point"}, {"gate_scale: .inf", "a finite number"}});
}

TEST_CASE("a backend that is not installed is refused briefly, however many folders are named") {
  std::string folders;
  for (int i = 0; i < 20'000; ++i) folders += "/no/" + std::to_string(i) + ",";
  Config config;
  config.parse(kRouting).set("plugin_dirs", "[" + folders + "]").set("backend", "absent");
  std::string message;
  try {
    const Router router(config);
  } catch (const Error& failure) {
    message = failure.what();
  }
  check_holds(message, "found no /no/0/libmoe_router_absent.so or ");
  CHECK(message.size() < 2000);
}

TEST_CASE("a model's config.json never names a plugin or a path to load") {
  const std::string keys = R"("backend": "./evil.so", "plugin_dirs": ["."], "device": "evil",
      "backend_options": {"evil": 1}, "model": "evil.yaml", "routing": {"top_k": 1}})";
  TempDir folder;
  folder.write("evil.yaml", "backend: ./evil.so");
  // A hub's cache keeps the file under its hash, and callers may resolve the link to it.
  for (const char* name : {"config.json", "CONFIG.JSON", "9f86d081884c7d65"}) {
    const fs::path file = folder.write(name, kMixtral + (", " + keys));
    Config direct(file);
    Config named;
    named.set("model", file);
    Config whole_folder(folder.path());
    for (const Config* config : {&direct, &named, &whole_folder}) {
      CHECK(config->routing().top_k == 2);
      CHECK(config->describe().find("evil") == std::string::npos);
    }
    for (const std::string& text : {with("backend: ./evil.so"), with("plugin_dirs: [.]"),
                                    "# a comment\n{" + keys, "{" + keys}) {
      CHECK_THROWS_AS((void)Config(folder.write(name, text)).routing(), Error);
    }
    folder.write("config.json", kMixtral + (", " + keys));
  }
}

}  // namespace
}  // namespace moe_router::test
