// Reading config.json. tests/python/test_families.py checks each family against transformers.
#include "described.hpp"
#include "support/paths.hpp"
#include "support/refusal.hpp"

namespace moe_router {
namespace {

TEST_CASE("a family brings what no key says, and its defaults fill in for omitted keys") {
  const json routing = routing_of(config_of("deepseek_v3", R"("n_routed_experts": 64)"));
  CHECK(routing["num_experts"] == 64);
  CHECK(routing["top_k"] == 8);
  CHECK(routing["scoring_func"] == "sigmoid");
  CHECK(routing["use_correction_bias"] == true);
  CHECK(routing["num_expert_group"] == 8);
  CHECK(routing["group_score"] == "top2_sum");
  CHECK(routing["routed_scaling_factor"] == 2.5);
  CHECK(routing_of(config_of("lfm2_moe"))["renormalize_epsilon"] == 1e-6);
  CHECK(routing_of(config_of("longcat_flash"))["num_experts"] == 768);
}

TEST_CASE("null means what it means to the family, and is refused where the model fails on it") {
  const auto with_null = [](std::string_view type, std::string_view key) {
    return config_of(type, fmt::format(R"("{}": null)", key));
  };
  constexpr const char* kScale = "routed_scaling_factor";
  CHECK(routing_of(with_null("mimo_v2_flash", kScale))[kScale] == 1);
  for (const char* key : {"n_group", "topk_group"}) {
    CHECK(routing_of(with_null("deepseek_v3", key))["num_expert_group"] == 1);
  }
  CHECK(routing_of(with_null("deepseek_v3", "norm_topk_prob"))["renormalize"] == false);
  const std::string vision = config_of("dots3_note_vision_encoder", R"("num_hidden_layers": 1,
      "mlp_layer_types": ["sparse"], "router_scaling_factor": null, "router_scale": 3)");
  CHECK(routing_of(vision)[kScale] == 3);
  for (const auto& [type, key] : {std::pair{"deepseek_v3", kScale},
                                  {"afmoe", "route_scale"},
                                  {"laguna", "moe_router_logit_softcapping"},
                                  {"longcat_flash", "zero_expert_num"}}) {
    check_refused(with_null(type, key), fmt::format("{} is null", key));
  }
}

TEST_CASE("a text config is found inside a multimodal one") {
  const auto family = [](std::string_view type, std::string_view keys) {
    return described(config_of(type, keys))["model"]["family"];
  };
  CHECK(family("llama4", R"("text_config": {})") == "llama4_text");
  CHECK(family("minimax_m3_vl", R"("text_config": {"model_type": "minimax_m2"})") ==
        "minimax_m3_vl_text");
  CHECK(family("kimi_k25", R"("text_config": {"model_type": "kimi_k2"})") == "kimi_k2");
  CHECK(family("internvl_chat", R"("llm_config": {"model_type": "qwen3_moe"})") == "qwen3_moe");
  CHECK(family("qwen3_omni_moe", R"("thinker_config": {"text_config": {}})") ==
        "qwen3_omni_moe_text");
  CHECK(family("glm4v_moe", R"("n_routed_experts": 16)") == "glm4v_moe_text");
  check_refused(config_of("llama4"), "no text_config");
  check_refused(config_of("llama4", R"("text_config": {"num_local_experts": "x"})"),
                "text_config.num_local_experts is");
}

TEST_CASE("dense models, unknown families and other rules are refused by name") {
  check_refused(config_of("llama"), "'llama' is a dense model");
  check_refused(config_of("new_moe", R"("num_experts": 8)"), "'new_moe' is an unknown family");
  check_refused(config_of("\\u001b[2J"), "dense model");
  check_refused(R"({"num_experts": 8})", "model_type is missing");
  check_refused(config_of("switch_transformers"), "capacity");
  check_refused(config_of("gemma4", R"("text_config": {})"), "dense");
  check_refused(config_of("granitemoehybrid", R"("num_local_experts": 0)"), "dense");
  check_refused(config_of("jamba", R"("num_experts": 1)"), "dense");
  check_refused(config_of("nemotron_h", R"("hybrid_override_pattern": "M-M*")"), "dense");
  check_refused(config_of("deepseek_v4", R"("scoring_func": "relu")"), "scoring_func is 'relu'");
  check_refused(config_of("deepseek_v2", R"("num_experts_per_tok": 2, "topk_method": "noaux_tc")"),
                "topk_method");
  check_refused(config_of("dbrx", R"("ffn_config": {"moe_normalize_expert_weights": 2})"), "norm");
  check_refused(config_of("ernie4_5_moe", R"("moe_norm_min": 0.5)"), "moe_norm_min");
}

TEST_CASE("a key that contradicts the family's router is refused or noted") {
  check_refused(config_of("deepseek_v3", R"("scoring_func": "softmax")"), "uses sigmoid");
  check_refused(config_of("deepseek_v3", R"("topk_method": "greedy")"), "noaux_tc");
  check_refused(config_of("minimax_m2", R"("use_routing_bias": false)"), "correction bias");
  const json found = described(config_of("qwen3_vl_moe_text", R"("norm_topk_prob": false)"));
  CHECK(found["config"]["routing"]["renormalize"] == true);
  CHECK(found["model"]["notes"].dump().find("norm_topk_prob has no effect") != std::string::npos);
}

TEST_CASE("each layer resolves by itself") {
  const std::string v4 = config_of("deepseek_v4", R"("num_hash_layers": 2)");
  CHECK(routing_of(v4)["use_correction_bias"] == true);
  CHECK(routing_of(v4, "1")["use_correction_bias"] == false);
  CHECK(routing_of(v4, "2")["use_correction_bias"] == true);
  check_refused(v4, "no layer 44", "44");
  check_refused(config_of("deepseek_v3"), "layer 2 is dense; the layers with experts are 3-60",
                "2");
  check_refused(config_of("llama4_text", R"("moe_layers": [1, 2, 7])"), "are 1-2, 7", "0");

  const std::string uneven = config_of(
      "hunyuan_v1_moe", R"("num_hidden_layers": 2, "num_experts": 8, "moe_topk": [2, 4])");
  CHECK(routing_of(uneven, "1")["top_k"] == 4);
  check_refused(uneven, "layers 0 and 1 route differently");
  const std::string one_more =
      config_of("mixtral", R"("per_layer_config": {"03": {"num_local_experts": 9}})");
  CHECK(routing_of(one_more, "3")["num_experts"] == 9);
}

TEST_CASE("a wrong value names its key and what was wanted") {
  check_refused(config_of("mixtral", R"("num_local_experts": 2.5)"), "2.5, wanted a whole number");
  check_refused(config_of("mixtral", R"("num_local_experts": 1e30)"), "num_local_experts");
  check_refused(config_of("mixtral", R"("num_local_experts": 5000)"), "4096");
  check_refused(config_of("mixtral", R"("num_hidden_layers": 2000000000)"), "wanted 0 to 4096");
  check_refused(config_of("deepseek_v2"), "num_experts_per_tok is missing");
  check_refused(config_of("olmoe", R"("norm_topk_prob": "no")"), "true or false");
  check_refused(config_of("qwen3_moe", R"("decoder_sparse_step": 0)"), "1 or more");
  check_refused(config_of("laguna", R"("mlp_layer_types": ["sparse"])"), "each of 40 layers");
  check_refused(config_of("step3p5", R"("moe_layers_enum": "1;2")"), "commas");
}

TEST_CASE("JSON is read as Python writes it, within limits") {
  const std::string odd = R"("limit": [0.0, Infinity, -Infinity, NaN], "text": "NaN \" [[ \\")";
  CHECK(routing_of(config_of("mixtral", odd))["top_k"] == 2);
  CHECK(routing_of("\xEF\xBB\xBF" + config_of("mixtral") + "\r\n")["top_k"] == 2);
  check_refused(config_of("glm4_moe", R"("routed_scaling_factor": NaN)"), "a finite number");
  check_refused("", "not valid JSON");
  check_refused("{\n\"model_type\": }", "line 2");
  check_refused("[1]", "wanted a JSON object");
  check_refused(std::string(100'000, '['), "nested");
  check_refused(std::string(17 << 20, ' '), "too large");
}

TEST_CASE("a hub's cache gives the snapshot that main names, or else the only one") {
  test::TempDir cache;
  const auto experts = [&](const char* part) {
    return Config(cache.path() / part).routing().num_experts;
  };
  cache.write("snapshots/aa/config.json", config_of("mixtral", R"("num_local_experts": 4)"));
  CHECK(experts("") == 4);
  cache.write("snapshots/bb/config.json", config_of("mixtral", R"("num_local_experts": 6)"));
  test::check_holds(test::refusal_of([&] { experts(""); }), "one of: aa, bb");
  cache.write("refs/main", "bb\n");
  CHECK(experts("") == 6);
  CHECK(experts("snapshots") == 6);
  CHECK(experts("snapshots/aa") == 4);
  CHECK(json::parse(Config(cache.path()).describe())["model"]["files"].size() == 2);
  cache.write("refs/main", "../snapshots/aa");
  test::check_holds(test::refusal_of([&] { experts(""); }), "the snapshots here are: aa, bb");
}

TEST_CASE("a config.json cannot name a plugin or a path to load") {
  test::TempDir folder;
  const auto path = folder.write(
      "config.json", config_of("mixtral", R"("backend": "./evil.so", "plugin_dirs": ["evil"],
                               "device": "evil", "model": "evil", "routing": {"top_k": 7})"));
  for (const auto& source : {path, folder.path()}) {
    const Config config(source);
    CHECK(config.describe().find("evil") == std::string::npos);
    CHECK(config.routing().top_k == 2);
  }
}

}  // namespace
}  // namespace moe_router
