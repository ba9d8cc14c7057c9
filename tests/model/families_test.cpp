// The families that transformers lacks, and how a config's family and keys are found.
#include "described.hpp"

namespace moe_router {
namespace {

constexpr const char* kSizes = R"("hidden_size": 8, "num_hidden_layers": 4, )";

std::string sized(std::string_view type, std::string_view keys) {
  return config_of(type, fmt::format("{}{}", kSizes, keys));
}

json model_of(const std::string& text, const std::string& layer = "") {
  return described(text, layer)["model"];
}

void check_routing(const std::string& text, const json& wanted, const std::string& layer = "") {
  const json routing = routing_of(text, layer);
  INFO(text);
  for (const auto& item : wanted.items())
    CHECK_MESSAGE(routing.at(item.key()) == item.value(), item.key());
}

void check_note(const std::string& text, std::string_view words, const std::string& layer = "") {
  const std::string notes = model_of(text, layer)["notes"].dump();
  INFO(text, " gave: ", notes);
  CHECK(notes.find(words) != std::string::npos);
}

TEST_CASE("OLMo 3's weights sum to k, and its dense layers are listed") {
  const auto olmo = [](std::string_view keys) { return sized("olmo3moe", keys); };
  check_routing(config_of("olmo3moe"), {{"renormalize", true}, {"routed_scaling_factor", 4}});
  check_routing(olmo(R"("original_num_experts_per_tok": 16)"), {{"routed_scaling_factor", 8}});
  check_routing(
      olmo(R"("restore_weight_scale": false, "normalize_expert_weights": null,
                        "gating_function": "sigmoid")"),
      {{"scoring_func", "sigmoid"}, {"renormalize", false}, {"routed_scaling_factor", 1}});
  CHECK(model_of(olmo(R"("dense_layers_indices": null)"))["moe_layers"] == json{1, 2, 3});
  CHECK(model_of(olmo(R"("dense_layers_indices": [2])"))["moe_layers"] == json{0, 1, 3});
  check_refused(olmo(R"("normalize_expert_weights": 2)"), "a norm");
  check_refused(olmo(R"("emo_eval_document_expert_pool": 32)"), "a document shares");
}

TEST_CASE("HunyuanImage 3 is read by its type or its class, with a k for each layer") {
  const std::string keys = R"("num_experts": 8, "moe_topk": [1, 2, 3, 4],
      "moe_layer_num_skipped": 1, "architectures": ["HunyuanImage3ForCausalMM"])";
  for (const char* type : {"hunyuan_image_3_moe", "Hunyuan"}) {
    check_routing(sized(type, keys), {{"top_k", 3}, {"renormalize", true}}, "2");
    check_refused(sized(type, keys), "layer 0 is dense", "0");
    check_refused(sized(type, keys + R"(, "moe_drop_tokens": true)"), "moe_drop_tokens", "2");
  }
}

TEST_CASE("DeepSeek-V4's DSpark layers are counted, and its image bias is noted") {
  const auto v4 = [](std::string_view keys) { return sized("deepseek_v4", keys); };
  const std::string dspark =
      R"("num_nextn_predict_layers": 1, "dspark_target_layer_ids": [1, 2, 3])";
  CHECK(model_of(v4(dspark))["draft_layers"] == json{4, 5, 6});
  CHECK(model_of(v4(dspark + R"(, "n_mtp_layers": 2)"))["draft_layers"] == json{4, 5});
  CHECK(model_of(v4(R"("dspark_target_layer_ids": [])"))["draft_layers"] == json{4});
  for (const char* layer : {"0", "3"}) check_note(v4(R"("vision_n_layers": 2)"), "bias_vl", layer);
  CHECK(model_of(v4(R"("vision_n_layers": 0)"), "3")["notes"].empty());
}

TEST_CASE("Phi, Kolibri, Inkling and Nemotron Shortcut get their rules") {
  check_routing(
      config_of("phimoe", R"("router_jitter_noise": 0.25)"),
      {{"scoring_func", "sparsemixer"}, {"jitter_epsilon", 0.25}, {"renormalize", false}});
  check_routing(config_of("kolibri1"), {{"bias_target", "logits"}, {"renormalize", false}});
  check_routing(config_of("kolibri1_1", R"("norm_topk_prob": true)"), {{"renormalize_epsilon", 0}});
  check_routing(config_of("inkling_mm_model", R"("text_config": {"model_type": "inkling_model"})"),
                {{"num_experts", 256},
                 {"num_fused_shared_experts", 2},
                 {"shared_weight_func", "joint"},
                 {"renormalize_epsilon", 0},
                 {"routed_scaling_factor", 8}});
  check_routing(config_of("inkling_text", R"("shared_expert_sink": false)"),
                {{"num_fused_shared_experts", 0}, {"shared_weight_func", "constant"}});
  check_refused(config_of("inkling_text", R"("gate_activation": "softmax")"), "shared experts");
  for (const int k : {1, 2}) {
    const std::string keys = fmt::format(
        R"("n_routed_experts": 8, "num_experts_per_tok": {}, "routed_scaling_factor": 5,
           "moe_router_bias_space": "logit", "layer_types": ["mlp", "shortcut_moe_gdp"])",
        k);
    check_routing(sized("nemotron4_text", keys),
                  {{"bias_target", "logits"}, {"renormalize", k > 1}}, "1");
  }
}

TEST_CASE("the engines' own families follow their keys") {
  const std::string counts = R"("num_experts": 8, "num_experts_per_tok": 2)";
  const std::string routed = R"("n_routed_experts": 8, "num_experts_per_tok": 2)";
  const std::string groups = R"(, "n_group": 4, "topk_group": 2)";
  check_routing(
      sized("bailing_moe", counts + groups),
      {{"scoring_func", "softmax"}, {"use_correction_bias", false}, {"group_score", "max"}});
  check_routing(
      sized("bailing_moe", counts + groups + R"(, "moe_router_enable_expert_bias": true)"),
      {{"scoring_func", "sigmoid"}, {"use_correction_bias", true}, {"group_score", "top2_sum"}});
  check_routing(sized("deepseek", routed + groups),
                {{"scoring_func", "softmax"}, {"renormalize", false}, {"num_expert_group", 1}});
  check_routing(
      config_of("deepseek_vl_v2", R"("language_config": )" + sized("deepseek_v2", routed + R"(,
                    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": true)")),
      {{"scoring_func", "sigmoid"}, {"use_correction_bias", true}, {"renormalize", true}});
  check_routing(config_of("minicpm5_moe", R"("topk_method": "greedy")"),
                {{"use_correction_bias", true}});
  check_routing(sized("grok-1", counts), {{"logit_softcap", 30}, {"renormalize", false}});
  check_routing(
      sized("xllm", counts + R"(, "norm_topk_prob": true, "moe_gate_bias": true,
                                         "router_scaling_factor": 2.5)"),
      {{"scoring_func", "sigmoid"}, {"use_correction_bias", true}, {"routed_scaling_factor", 2.5}});
  check_routing(sized("ernie5_5_moe", routed), {{"scoring_func", "none"}});
  check_note(sized("ernie5_5_moe", routed), "sum of two gates' sigmoids");
  check_routing(
      sized("ernie4_5_moe_vl", R"("moe_num_experts": [8, 16], "moe_layer_start_index": [2, 1])"),
      {{"num_experts", 8}}, "2");
  check_routing(sized("interns1_pro_text", counts), {{"scoring_func", "softmax"}});
  check_refused(sized("interns1_pro_text", counts + R"(, "router_n_groups": 2)"), "in each group");
  check_refused(sized("llada2_moe", counts + R"(, "expert_capacity": 4)"), "a block of tokens");
  check_refused(sized("minicpm", R"("vocab_size": 8)"), "dense");
  CHECK(model_of(sized("interns2_mobius_text", counts + R"(, "num_blocks": 2)"),
                 "3")["tensors"]["gate_weight"] == json{"meta_mlp.1.gate.weight"});
  CHECK(model_of(
            sized("nomic_bert",
                  R"("num_experts": 8, "moe_top_k": 2, "moe_every_n_layers": 2)"))["moe_layers"] ==
        json{1, 3});
}

TEST_CASE("Mistral's params.json is known by its keys") {
  const std::string params = R"({"dim": 8, "n_layers": 6, "moe": {"num_experts": 16,
      "num_experts_per_tok": 4, "first_k_dense_replace": 1, "route_every_n": 2, "routed_scale": 2,
      "router_temperature": 3}})";
  check_routing(params, {{"num_experts", 16}, {"top_k", 4}, {"routed_scaling_factor", 2}});
  CHECK(model_of(params)["moe_layers"] == json{2, 4});
  check_note(params, "'moe.router_temperature' has no effect");
  check_refused(R"({"dim": 8, "n_layers": 6})", "dense");
  check_refused(R"({"dim": 8, "n_layers": 6, "n_routed_experts": 8})", "model_type is missing");
}

TEST_CASE("architectures counts where model_type is missing, unknown or misleading") {
  const auto with_class = [](std::string_view type, std::string_view name, std::string_view keys) {
    return config_of(type, fmt::format(R"("architectures": ["{}"], {})", name, keys));
  };
  CHECK(model_of(R"({"architectures": ["Qwen3MoeForCausalLM"]})")["family"] == "qwen3_moe");
  CHECK(model_of(R"({"architectures": ["HunYuanMoEV1ForCausalLM"]})")["family"] ==
        "hunyuan_v1_moe");
  for (const char* type : {"mixtral", "made_up"}) {
    const std::string text = with_class(type, "MiniMaxM2ForCausalLM", R"("num_local_experts": 16)");
    check_routing(text, {{"scoring_func", "sigmoid"}});
    check_note(text, "architectures names 'MiniMaxM2ForCausalLM', which counts");
  }
  const json same =
      model_of(with_class("kimi_k2", "DeepseekV3ForCausalLM", R"("n_routed_experts": 64)"));
  CHECK(same["family"] == "kimi_k2");
  CHECK(same["notes"].empty());
  const std::string unfit = with_class("deepseek_v3", "DeepseekV2ForCausalLM",
                                       R"("num_experts_per_tok": 2, "topk_method": "noaux_tc")");
  check_routing(unfit, {{"use_correction_bias", true}});
  check_note(unfit, "which its keys don't fit");
  check_refused(with_class("moondream1", "HfMoondream", R"("hidden_size": 8)"), "dense");
}

TEST_CASE("where two names for a setting disagree, the family's own wins, with a note") {
  const std::string stale =
      config_of("glm_moe_dsa", R"("n_routed_experts": 168, "num_experts": 256)");
  check_routing(stale, {{"num_experts", 168}});
  check_note(stale, "num_experts is 256, but n_routed_experts is 168");
  check_routing(config_of("qwen3_moe", R"("num_experts": 16, "num_local_experts": 32)"),
                {{"num_experts", 16}});
  check_routing(config_of("mixtral", R"("num_experts": 16, "num_local_experts": 32)"),
                {{"num_experts", 32}});
  check_routing(config_of("mixtral", R"("num_experts": 16, "num_local_experts": null)"),
                {{"num_experts", 16}});
  CHECK(model_of(config_of("mixtral", R"("num_experts": 16, "num_local_experts": 16)"))["notes"]
            .empty());
}

TEST_CASE("a key that looks like routing and that the family doesn't read is noted") {
  for (const std::string key : {"n_routed_experts", "moe_top_k", "routed_scaling_factor", "n_group",
                                "router_temperature", "n_routed_experts_per_layer"}) {
    check_note(config_of("mixtral", fmt::format(R"("{}": 4)", key)), key);
  }
  const std::string harmless = R"("n_routed_experts": 8, "n_group": 4, "topk_group": 4, "top_k": 50,
      "router_aux_loss_coef": 0.1, "moe_intermediate_size": 8, "use_new_router": false)";
  CHECK(model_of(config_of("mixtral", harmless))["notes"].empty());
}

TEST_CASE("a key that would turn a part of the family's rule off is noted") {
  for (const std::string key :
       {"moe_renormalize", "route_norm", "use_expert_bias", "use_grouped_topk"}) {
    check_note(config_of("deepseek_v3", fmt::format(R"("{}": false)", key)), key);
    CHECK(model_of(config_of("deepseek_v3", fmt::format(R"("{}": true)", key)))["notes"].empty());
  }
  check_note(config_of("axk1", R"("topk_method": "none")"), "topk_method has no effect");
}

TEST_CASE("where a wrapper and its text config disagree, a note says which counted") {
  const auto with_both = [](std::string_view type, int outer) {
    return config_of(
        type, fmt::format(R"("num_experts": {}, "text_config": {{"num_experts": 16}})", outer));
  };
  check_routing(with_both("qwen3_5_moe", 32), {{"num_experts", 16}});
  check_note(with_both("qwen3_5_moe", 32), "'num_experts' has no effect");
  check_routing(with_both("qwen3_moe", 32), {{"num_experts", 32}});
  check_note(with_both("qwen3_moe", 32), "'text_config.num_experts' has no effect");
  CHECK(model_of(with_both("qwen3_5_moe", 16))["notes"].empty());
}

TEST_CASE("a fault in the drafts' keys stops only a draft layer") {
  const std::string text = config_of("nemotron_h", R"("hybrid_override_pattern": "ME",
      "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": null)");
  check_routing(text, {{"num_experts", 8}}, "1");
  check_note(text, "the draft layers are left out");
  check_refused(text, "mtp_hybrid_override_pattern is null", "3");
}

TEST_CASE("a pruned or a Puzzle model's layer gets its own counts") {
  const std::string pruned = sized(
      "glm4_moe", R"("n_routed_experts": 32, "n_routed_experts_per_layer": [null, 16, 32, 24])");
  check_routing(pruned, {{"num_experts", 24}}, "3");
  check_routing(pruned, {{"num_experts", 32}});
  check_note(pruned, "n_routed_experts_per_layer gives each layer its own");
  const std::string puzzle = config_of("nemotron_h_puzzle", R"("hybrid_override_pattern": "ME",
      "block_configs": [{}, {"n_routed_experts": 16, "num_experts_per_tok": 3}],
      "num_nextn_predict_layers": 1, "mtp_block_configs": [{}, {"n_routed_experts": 32}])");
  check_routing(puzzle, {{"num_experts", 16}, {"top_k", 3}});
  check_routing(puzzle, {{"num_experts", 32}}, "3");
}

TEST_CASE("draft layers follow the model's own, with their tensors' names") {
  const auto gate = [](const std::string& text, const std::string& layer) {
    return model_of(text, layer)["tensors"]["gate_weight"][0];
  };
  CHECK(gate(config_of("deepseek_v3"), "61") == "layers.61.mlp.gate.weight");
  CHECK(gate(config_of("qwen3_next"), "48") == "mtp.layers.0.mlp.gate.weight");
  const std::string nemotron =
      config_of("nemotron_h", R"("hybrid_override_pattern": "ME", "num_nextn_predict_layers": 1)");
  CHECK(gate(nemotron, "3") == "mtp.layers.1.mixer.gate.weight");
  check_refused(nemotron, "layer 2 is dense", "2");

  const std::string dspark = sized("deepseek_v41_text", R"("n_routed_experts": 32,
      "num_experts_per_tok": 6, "num_nextn_predict_layers": 2, "dspark_n_routed_experts": 16,
      "dspark_num_experts_per_tok": 3)");
  check_routing(dspark, {{"num_experts", 32}, {"top_k", 6}});
  check_routing(dspark, {{"num_experts", 16}, {"top_k", 3}}, "5");
  CHECK(gate(dspark, "5") == "mtp.1.ffn.gate.weight");
  CHECK(model_of(dspark)["moe_layers"] == json{0, 1, 2, 3});
  CHECK(model_of(dspark)["draft_layers"] == json{4, 5});

  check_refused(config_of("deepseek_v3", R"("num_nextn_predict_layers": 0)"), "no layer 61", "61");
  check_refused(config_of("ernie4_5_moe", R"("num_nextn_predict_layers": 1)"), "is dense", "28");
  CHECK(model_of(
            sized("step3p5",
                  R"("moe_layers_enum": "3,5", "num_nextn_predict_layers": 2)"))["draft_layers"] ==
        json{5});
}

}  // namespace
}  // namespace moe_router
