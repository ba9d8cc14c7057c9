// Each row follows the family's router and config class in transformers, and its numbers are that
// class's defaults. tests/python/test_families.py holds the rows to the installed transformers.
#include "model/shorthand.hpp"

namespace moe_router::model {
namespace {

constexpr Count any_experts(Default count) {
  return {"num_experts n_routed_experts num_local_experts", count};
}
constexpr Count moe_topk(Default count) { return {"moe_topk num_experts_per_tok", count}; }
constexpr Count kErnieExperts{"moe_num_experts.0 num_experts", 64};
constexpr Count kErnieTopK{"moe_k num_experts_per_tok", 6};
constexpr Layers kErnieLayers{ernie_layers, {"moe_layer_start_index.0", 1}};

constexpr Rule mistral(Flag renormalize) {
  return {
      .scoring = kSoftmax, .renormalize = renormalize, .groups = groups(1, 1), .scale = scale(1)};
}

constexpr Rule kBailingHybrid = grouped(2.5, {{"n_group num_expert_group", 8}, {"topk_group", 4}},
                                        {"norm_topk_prob moe_renormalize", true});
constexpr Rule kCohere{.scoring = {"expert_selection_fn", "softmax"},
                       .renormalize = norm(true),
                       .quirk = cohere_softmax};
constexpr Rule kDeepSeekV2{
    .scoring = kSoftmax, .renormalize = kNever, .scale = scale(1), .quirk = deepseek_v2_method};
constexpr Rule kErnie = biased({"", 1}, ernie_norm_floor, kSoftmax);
constexpr Rule kInkling{.scoring = {"gate_activation", "sigmoid"},
                        .renormalize = {"norm_after_topk", true},
                        .epsilon = 0,
                        .bias = {"use_gate_bias", true},
                        .scale = {"route_scale", 8},
                        .quirk = inkling_shared_experts};
constexpr Rule kInkling2 =
    biased({"route_scale routed_scaling_factor", 8}, nullptr, {"scoring_func", "sigmoid"});
constexpr Rule kKimi = grouped(2.446, {{"num_expert_group n_group", 1}, {"topk_group", 1}},
                               {"moe_renormalize norm_topk_prob", true});
constexpr Rule kKolibri{.scoring = kSigmoid,
                        .renormalize = norm(false),
                        .epsilon = 0,
                        .bias = kAlways,
                        .bias_target = "logits"};
constexpr Rule kLfm2{.scoring = kSigmoid,
                     .renormalize = norm(true),
                     .epsilon = 1e-6,
                     .bias = {"use_expert_bias", true},
                     .scale = scale(1)};
constexpr Rule kLongcat{.scoring = kSoftmax,
                        .renormalize = kNever,
                        .bias = kAlways,
                        .scale = scale(6),
                        .quirk = longcat_zero_experts};
constexpr Rule kMimo = [] {
  Rule rule = grouped(1);
  rule.scale_if_null = 1;  // as in its published config
  return rule;
}();
constexpr Rule kMiniCpm = [] {
  Rule rule = grouped(3.66);
  rule.ignores_topk_method = true;  // its config says greedy
  return rule;
}();
constexpr Rule kMuse{.scoring = kSigmoid, .epsilon = 1e-15, .bias = kAlways, .scale = scale(1)};
constexpr Rule kPhi{.scoring = kSoftmax, .renormalize = kNever, .quirk = phi_sparsemixer};
constexpr Rule kZaya{
    .scoring = kSoftmax, .renormalize = kNever, .bias = kAlways, .quirk = zaya_skip_expert};

constexpr Tensors kPlainBias = gate_with("mlp.gate.bias mlp.gate.e_score_correction_bias");
constexpr Tensors kBlockBias =
    gate_with("mlp.e_score_correction_bias mlp.gate.e_score_correction_bias");
constexpr Tensors kSparseBlock{
    "block_sparse_moe.gate.weight mlp.gate.weight",
    "block_sparse_moe.e_score_correction_bias block_sparse_moe.gate.e_score_correction_bias "
    "mlp.e_score_correction_bias mlp.gate.e_score_correction_bias"};
constexpr Tensors kRouterGate{"mlp.router.gate.weight mlp.gate.weight",
                              "mlp.expert_bias mlp.e_score_correction_bias"};
constexpr Tensors kFeedForward{"feed_forward.router.weight"};
constexpr Tensors kGranite{"block_sparse_moe.router.layer.weight block_sparse_moe.router.weight"};
constexpr Tensors kGptOss{.gate_weight = "mlp.router.weight", .gate_bias = "mlp.router.bias"};
constexpr Tensors kGemma{
    .gate_weight = "router.proj.weight",
    .expert_scale = "router.per_expert_scale",
    .note = "hidden_states are the input of router.proj, after the router's own norm and scale"};
constexpr Tensors kErgoTensors{
    .gate_weight = "mlp.gate.linear.weight",
    .correction_bias = "feed_forward.router_bias mlp.gate.e_score_correction_bias",
    .gate_weight_transposed = "feed_forward.gate_kernel"};
constexpr Tensors kErnieTensors = gate_with(
    "mlp.moe_statics.e_score_correction_bias mlp.gate.moe_statics.e_score_correction_bias");
constexpr Tensors kErnieVlTensors{
    .gate_weight = "mlp.text_moe.gate.weight",
    .correction_bias =
        "mlp.moe_statics.e_score_correction_bias "
        "mlp.text_moe.gate.moe_statics.e_score_correction_bias",
    .gate_weight_transposed = "mlp.gate.weight",
    .correction_bias_stacked = "mlp.moe_statics.e_score_correction_bias",
    .note = "these are the text router's tensors; image rows have a router of their own"};
constexpr Tensors kInklingTensors{
    .gate_weight = kPlainBias.gate_weight,
    .correction_bias = kPlainBias.correction_bias,
    .note =
        "the model multiplies these weights by its learned mlp.gate.global_scale, if it has one"};
constexpr Tensors kKolibriTensors =
    gate_with("moe.router.expert_bias mlp.gate.e_score_correction_bias");
constexpr Tensors kLongcatTensors{.gate_weight = "mlp.router.classifier.weight",
                                  .correction_bias = "mlp.router.e_score_correction_bias",
                                  .gate_bias = "mlp.router.classifier.bias",
                                  .has_gate_bias = {"router_bias", false}};
constexpr Tensors kMuseTensors{.gate_weight = kGate.gate_weight,
                               .correction_bias = kGate.correction_bias,
                               .gate_scale = {"output_multiplier", 0.1767766952966369}};

// clang-format off
constexpr Family kFamilies[] = {
  // model_type            H, layers        E                      k             rule, layers, tensors
  {"afmoe",                sizes(2048, 32), experts(64),           per_tok(6),   biased({"route_scale", 1}), dense(1, "num_dense_layers"), kRouterGate},
  {"aria_text",            sizes(4096, 32), {"moe_num_experts", 8}, {"moe_topk", 2}, softmax(kAlways), kEvery, {"mlp.router.weight"}},
  {"axk1",                 sizes(7168, 61), routed(192),           per_tok(8),   grouped(2.5, groups(8, 4)), dense(1), kGate},
  {"axk2",                 sizes(2048, 48), routed(128),           per_tok(8),   grouped(2.5), dense(1), kGate},
  {"bailing_hybrid",       sizes(2560, 42), experts_or_local(512), {"num_experts_per_tok num_experts_per_token", 8}, kBailingHybrid, dense(2), kExpertBias},
  {"beam",                 sizes(5120, 52), experts(256),          per_tok(8),   grouped(2.5, groups(8, 4)), dense(3), kGate},
  {"cohere2_moe",          sizes(8192, 40), experts(8),            per_tok(2),   kCohere, dense(0), kGate},
  {"dbrx",                 {{"d_model hidden_size", 2048}, {"n_layers num_hidden_layers", 24}},
                           {"ffn_config.moe_num_experts", 4}, {"ffn_config.moe_top_k", 1}, softmax(kAlways, dbrx_norm), kEvery,
                           {.gate_weight = "ffn.router.layer.weight", .stack = "blocks.{}"}},
  {"deepseek_ocr2_text",   sizes(4096, 32), any_routed(64),        per_tok(kRequired), kDeepSeekV2, dense(0), kGate},
  {"deepseek_v2",          sizes(4096, 32), any_routed(64),        per_tok(kRequired), kDeepSeekV2, dense(0), kGate},
  {"deepseek_v3",          sizes(7168, 61), routed(256),           per_tok(8),   grouped(2.5, groups(8, 4)), dense(3), kGate},
  {"deepseek_v32",         sizes(7168, 61), any_routed(256),       per_tok(8),   grouped(2.5, groups(8, 4)), dense(3), kGate},
  {"deepseek_v4",          sizes(4096, 43), routed(256),           per_tok(6),   kDeepSeekV4, {after_hashed, {"num_hash_layers default_num_hash_layers", 3}}, kDeepSeekV4Tensors},
  {"diffusion_gemma_text", sizes(2304, 30), experts(kRequired),    {"top_k_experts"}, softmax(kAlways), kEvery, kGemma},
  {"dots1",                sizes(4608, 62), routed(kRequired),     per_tok(kRequired), grouped(1, groups(1, 1), norm(false)), dense(0), kGate},
  {"dots3_note_text",      sizes(5120, 46), routed(256),           per_tok(8),   grouped(1), dense(1), kGate},
  {"dots3_note_vision_encoder", sizes(1536, 42), {"pyramid_num_routed num_local_experts", 64}, {"num_experts_per_tok capacity_factor", 2},
                           biased({"", 1}, dots_vision_keys), {dots_vision_layers},
                           {.gate_weight = "mlp.gate_weight mlp.gate.weight", .correction_bias = "mlp.router_bias mlp.e_score_correction_bias", .stack = "blocks.{}"}},
  {"ergo",                 sizes(8192, 64), experts(256),          per_tok(8),   biased({"moe_routed_scaling_factor", 2.8284271247461903}), dense(1, "num_dense_blocks"), kErgoTensors},
  {"ernie4_5_moe",         sizes(2560, 28), kErnieExperts,         kErnieTopK,   kErnie, kErnieLayers, kErnieTensors},
  {"ernie4_5_vl_moe_text", sizes(2560, 28), kErnieExperts,         kErnieTopK,   kErnie, kErnieLayers, kErnieVlTensors},
  {"exaone_moe",           sizes(4096, 32), experts(64),           per_tok(8),   grouped(2.5), dense(1), kBlockBias},
  {"flex_olmo",            sizes(4096, 32), experts_or_local(7),   per_tok(5),   softmax(norm(false)), kEvery, kGate},
  {"flint",                sizes(2048, 49), experts(256),          per_tok(6),   sigmoid(norm(true)), {sparse_step, {"", 2}}, kGate},
  {"gemma4_text",          sizes(2304, 30), experts(kRequired),    {"top_k_experts"}, softmax(kAlways), {if_enabled, {"enable_moe_block"}}, kGemma},
  {"glm4_moe",             sizes(4096, 46), routed(128),           per_tok(8),   grouped(1), dense(1), kGate},
  {"glm4_moe_lite",        sizes(2048, 47), routed(64),            per_tok(4),   grouped(1.8), dense(1), kGate},
  {"glm4v_moe_text",       sizes(4096, 46), routed(128),           per_tok(8),   grouped(1), dense(1), kGate},
  {"glm5_next_text",       sizes(4096, 45), routed(288),           per_tok(8),   grouped(2.5), dense(3), kGate},
  {"glm_moe_dsa",          sizes(6144, 78), any_routed(256),       per_tok(8),   grouped(2.5), dense(3), kGate},
  {"gpt_oss",              sizes(2880, 36), local_or_experts(128), per_tok(4),   softmax(kAlways), kEvery, kGptOss},
  {"granitemoe",           sizes(4096, 32), local(8),              per_tok(2),   softmax(kAlways), kEvery, kGranite},
  {"granitemoe_swa",       sizes(4096, 32), local(8),              per_tok(2),   softmax(kAlways), kEvery, kGranite},
  {"granitemoehybrid",     sizes(4096, 32), local(8),              per_tok(2),   softmax(kAlways), kEvery, kGranite},
  {"granitemoeshared",     sizes(4096, 32), local(8),              per_tok(2),   softmax(kAlways), kEvery, kGranite},
  {"hunyuan_v1_moe",       sizes(4096, 32), experts_or_local(1),   moe_topk(1),  softmax(kAlways), kEvery, {"mlp.gate.wg.weight"}},
  {"hy_v3",                sizes(4096, 80), experts_or_local(192), per_tok(8),   biased({"router_scaling_factor", 2.826}), dense(1), kRouterGate},
  {"hy_v4",                sizes(2816, 34), routed(256),           per_tok(8),   grouped(2.827), dense(1), kGate},
  {"hy_v4_vl_text",        sizes(6144, 78), routed(256),           per_tok(8),   grouped(2.827), dense(1), kGate},
  {"inkling2_loop_text",   sizes(2304, 24), routed(128),           per_tok(8),   kInkling2, kEvery, kPlainBias},
  {"inkling2_text",        sizes(4608, 48), routed(384),           per_tok(8),   kInkling2, kEvery, kPlainBias},
  {"inkling_text",         sizes(6144, 66), routed(256),           per_tok(6),   kInkling, dense(0, "dense_mlp_idx"), kInklingTensors},
  {"jamba",                sizes(4096, 32), experts_or_local(16),  per_tok(2),   softmax(kNever), {jamba_layers, experts_or_local(16)}, kFeedForward},
  {"jetmoe",               sizes(2048, 12), local(8),              per_tok(2),   softmax(kAlways), kEvery,
                           {.gate_weight = "mlp.router.layer.weight", .note = "these are the MLP router's tensors; attention has a router of its own"}},
  {"kimi_linear",          sizes(2304, 27), experts_or_local(256), {"num_experts_per_token num_experts_per_tok", 8}, kKimi, dense(1), kSparseBlock},
  {"kolibri1",             sizes(2560, 50), experts_or_local(384), per_tok(6),   kKolibri, kEvery, kKolibriTensors},
  {"kolibri1_1",           sizes(2560, 50), experts_or_local(384), per_tok(6),   kKolibri, {sparse_step, {"", 2}}, kKolibriTensors},
  {"laguna",               sizes(2048, 40), experts(256),          per_tok(8),   biased({"moe_routed_scaling_factor", 1}, laguna_softcap), dense(1),
                           gate_with("mlp.experts.e_score_correction_bias mlp.gate.e_score_correction_bias")},
  {"lara_mini",            sizes(1024, 34), experts(128),          per_tok(4),   softmax(norm(true)), kEvery, kGate},
  {"lfm2_moe",             sizes(2048, 32), experts(32),           per_tok(4),   kLfm2, dense(2, "num_dense_layers"), {"feed_forward.gate.weight", "feed_forward.expert_bias"}},
  {"llama4_text",          sizes(5120, 48), local(16),             per_tok(1),   sigmoid(kNever), {llama4_layers}, kFeedForward},
  {"longcat_flash",        {{"hidden_size", 6144}, {"num_layers", 28}}, routed(512), moe_topk(12), kLongcat, kEvery,
                           kLongcatTensors},
  {"mellum",               sizes(2304, 28), experts_or_local(64),  per_tok(8),   softmax(norm(true)), dense(0), kGate},
  {"mimo_v2_flash",        sizes(4096, 48), routed(256),           per_tok(8),   kMimo, {listed, {"", 1}}, kGate},
  {"minicpm5_moe",         sizes(2048, 28), routed(160),           per_tok(16),  kMiniCpm, dense(1), kGate},
  {"minimax",              sizes(4096, 32), local_or_experts(8),   per_tok(2),   softmax(kAlways), kEvery, kSparseBlock},
  {"minimax_m2",           sizes(3072, 62), local_or_experts(256), per_tok(8),   biased({"", 1}), kEvery, kSparseBlock},
  {"minimax_m3_vl_text",   sizes(6144, 60), local_or_experts(128), per_tok(4),   biased(scale(2)), {listed, {"", 0}}, kSparseBlock},
  {"mistral4",             sizes(4096, 36), routed(128),           per_tok(4),   mistral(norm(true)), dense(0), kGate},
  {"mistral_large4_text",  sizes(6144, 72), any_routed(128),       per_tok(4),   mistral(kAlways), dense(1), {"gate.weight mlp.gate.weight"}},
  {"mixtral",              sizes(4096, 32), local_or_experts(8),   per_tok(2),   softmax(kAlways), kEvery, kSparseBlock},
  {"muse_spark_text",      sizes(8192, 62), local(256),            per_tok(8),   kMuse, dense(0), kMuseTensors},
  {"nemotron_h",           {{"hidden_size", 4096}, {"", 0}}, routed(8), per_tok(2), grouped(1), {nemotron_layers},
                           {"mixer.gate.weight", "mixer.gate.e_score_correction_bias"}},
  {"olmoe",                sizes(2048, 16), experts_or_local(64),  per_tok(8),   softmax(norm(false)), kEvery, kGate},
  {"openai_privacy_filter", sizes(640, 8),  local_or_experts(128), per_tok(4),   softmax(kAlways), kEvery, kGptOss},
  {"param2moe",            sizes(2048, 21), any_experts(64),       per_tok(6),   grouped(2.5), dense(1), kExpertBias},
  {"phimoe",               sizes(4096, 32), local(16),             per_tok(2),   kPhi, kEvery, {"block_sparse_moe.gate.weight mlp.router.weight"}},
  {"qwen2_moe",            sizes(2048, 24), experts(60),           per_tok(4),   softmax(norm(false)), kSparseStep, kGate},
  {"qwen3_5_moe_text",     sizes(2048, 40), experts(256),          per_tok(8),   softmax(kAlways), kEvery, kGate},
  {"qwen3_moe",            sizes(2048, 24), experts_or_local(128), per_tok(8),   softmax(norm(false)), kSparseStep, kGate},
  {"qwen3_next",           sizes(2048, 48), experts(512),          per_tok(10),  softmax(norm(true)), kSparseStep, kGate},
  {"qwen3_omni_moe_talker_text", sizes(1024, 20), experts_or_local(128), per_tok(8), softmax(norm(false)), kSparseStep, kGate},
  {"qwen3_omni_moe_text",  sizes(2048, 28), experts(128),          per_tok(8),   softmax(norm(true)), kSparseStep, kGate},
  {"qwen3_vl_moe_text",    sizes(2048, 24), experts_or_local(60),  per_tok(4),   softmax(kAlways), kSparseStep, kGate},
  {"qwen4_exp_text",       sizes(2048, 40), experts(512),          per_tok(10),  softmax(norm(true)), kEvery, kGate},
  {"qwen4_moe_text",       sizes(2048, 40), experts(512),          per_tok(10),  softmax(norm(true)), kEvery, kGate},
  {"sarvam_mla",           sizes(4096, 32), any_experts(128),      per_tok(8),   grouped(2.5), dense(1), kGate},
  {"sarvam_moe",           sizes(4096, 19), any_experts(128),      per_tok(6),   grouped(2.5), dense(1), kExpertBias},
  {"solar_open",           sizes(4096, 48), routed(128),           per_tok(8),   grouped(1), kEvery, kGate},
  {"step3p5",              sizes(4096, 45), {"moe_num_experts n_routed_experts", 288}, {"moe_top_k num_experts_per_tok", 8},
                           biased({"moe_router_scaling_factor", 1}), {listed, {"", 3}},
                           {"moe.gate.weight mlp.gate.weight", "moe.router_bias mlp.gate.e_score_correction_bias"}},
  {"unlimited_ocr_text",   sizes(1280, 12), any_routed(64),        per_tok(6),   kDeepSeekV2, dense(1), kGate},
  {"zaya",                 sizes(2048, 40), experts(16),           {"num_experts_per_tok moe_router_topk", 1}, kZaya, kEvery,
                           {.correction_bias = "mlp.gate.balancing_biases", .note = "its gate is a small network, so bring logits"}},
};
// clang-format on

}  // namespace

std::span<const Family> transformers_families() { return kFamilies; }

}  // namespace moe_router::model
