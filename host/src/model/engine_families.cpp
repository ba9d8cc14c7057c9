// The families that transformers lacks. Each row follows the model file of vLLM or SGLang, or else
// the publisher's, and its numbers are the defaults of the config class. Where an engine takes that
// class from the model instead, the sizes are required.
#include "model/shorthand.hpp"

namespace moe_router::model {
namespace {

constexpr Sizes kOwnSizes = sizes(kRequired, kRequired);
constexpr Count kOwnTopK = per_tok(kRequired);
constexpr Count kStepExperts{"moe_num_experts"};
constexpr Count kStepTopK{"moe_top_k"};

constexpr Rule bailing(double factor, Groups layout) {
  return {.scoring = kSoftmax,
          .renormalize = norm(true),
          .bias = {"moe_router_enable_expert_bias", false},
          .groups = layout,
          .scale = scale(factor),
          .quirk = bailing_scores};
}
constexpr Rule mistral(Groups layout, Number factor) {
  layout.score = "max";
  return {.scoring = kSoftmax, .groups = layout, .scale = factor};
}

constexpr Rule kAlice{.scoring = kSigmoid, .renormalize = norm(true), .bias = kAlways};
// DeepSeek's own code before V3, in which each part of the rule has a key.
constexpr Rule kDeepSeek{.scoring = {"scoring_func", "softmax"},
                         .renormalize = norm(false),
                         .scale = scale(1),
                         .quirk = deepseek_method};
constexpr Rule kErnie5{
    .scoring = kSigmoid, .renormalize = norm(true), .bias = kAlways, .quirk = ernie_summed_scores};
constexpr Rule kHorizon{.scoring = {"router_score_func", "sigmoid"},
                        .renormalize = {"norm_topk_prob"},
                        .bias = {"moe_gate_bias", false},
                        .scale = {"router_scaling_factor", 1},
                        .scale_if_null = 1};
constexpr Rule kLlada = [] {
  Rule rule = bailing(1, groups(1, 1));
  rule.quirk = llada_blocks;
  return rule;
}();
constexpr Rule kMistralParams = mistral(
    {{"moe.num_expert_groups", 1}, {"moe.num_expert_groups_per_tok", 1}}, {"moe.routed_scale", 1});
constexpr Rule kOlmo3{.scoring = {"gating_function", "softmax"}, .quirk = olmo_weights};
constexpr Rule kPangu{.scoring = kSigmoid,
                      .renormalize = norm(true),
                      .bias = {"router_enable_expert_bias", false},
                      .scale = {"routed_scaling_factor"}};
constexpr Rule kStep5{.scoring = {"moe_router_activation", "sigmoid"},
                      .renormalize = {"norm_expert_weight", true},
                      .bias = kAlways,
                      .scale = {"moe_router_scaling_factor", 1}};

constexpr Tensors kDeepSeekV41Tensors = [] {
  Tensors tensors = kDeepSeekV4Tensors;
  tensors.note_needs = "";
  return tensors;
}();
constexpr Tensors kErnie5Tensors{
    .correction_bias = "block_sparse_moe.e_score_correction_bias",
    .expert_scale = "block_sparse_moe.gate.routed_scaling_factor_param"};
constexpr Tensors kHorizonTensors{
    .gate_weight = "mlp.gate.weight",
    .correction_bias = "mlp.gate.bias",
    .note = "these are the MLP router's tensors; attention may have a router of its own"};
constexpr Tensors kMistralTensors{"gate.weight feed_forward.gate.weight mlp.gate.weight"};
constexpr Tensors kMobiusTensors{
    .gate_weight = "gate.weight", .stack = "meta_mlp.{}", .num_routers = {"num_blocks"}};
constexpr Tensors kMoondreamTensors{
    .gate_weight = "mlp.router.weight", .gate_bias = "mlp.router.bias", .stack = "blocks.{}"};
constexpr Tensors kStepTensors{"moe.gate.weight", "moe.router_bias"};

// clang-format off
constexpr Family kFamilies[] = {
  // model_type            H, layers        E                   k            rule, layers, tensors
  {"alice_ai",             kOwnSizes,       experts(kRequired), kOwnTopK,    kAlice, kEvery, kGate},
  {"bailing_moe",          kOwnSizes,       experts(kRequired), kOwnTopK,    bailing(1, groups(1, 1)), dense(0), kExpertBias},
  {"bailing_moe_v2",       sizes(1024, 24), experts(16),        per_tok(2),  bailing(2.5, groups(8, 4)), dense(0), kExpertBias},
  {"deepseek",             sizes(4096, 30), routed(0),          kOwnTopK,    kDeepSeek, dense(0), kGate},
  {"deepseek_v41_text",    kOwnSizes,       routed(kRequired),  kOwnTopK,    kDeepSeekV4, kEvery, kDeepSeekV41Tensors},
  {"ernie5_5_moe",         kOwnSizes,       routed(kRequired),  kOwnTopK,    kErnie5, dense(0), kErnie5Tensors},
  {"gigachat3_5",          sizes(1280, 12), routed(64),         per_tok(6),  grouped(2.5), dense(1), kGate},
  {"grok-1",               kOwnSizes,       local_or_experts(kRequired), kOwnTopK, softmax(kNever, grok_softcap), kEvery,
                           {"block_sparse_moe.gate.weight moe_block.gate.weight"}},
  {"hunyuan_image_3_moe",  sizes(4096, 32), experts(1),         {"moe_topk", 1}, softmax(kAlways, hunyuan_plain_top_k),
                           {hunyuan_layers, experts(1)}, {"mlp.gate.wg.weight"}},
  {"hy_v4_flash_text",     sizes(3072, 42), routed(512),        per_tok(16), grouped(3.998), dense(1), kGate},
  {"interns1_pro_text",    kOwnSizes,       experts(kRequired), kOwnTopK,    softmax(norm(true), intern_groups), kSparseStep, kGate},
  {"interns2_mobius_text", sizes(2048, 40), experts(kRequired), kOwnTopK,    softmax(norm(true)), kEvery, kMobiusTensors},
  {"iquest_q1",            sizes(3072, 88), experts(256),       per_tok(8),  softmax(kAlways), {sparse_step, {"", 1}}, kGate},
  {"iquest_q1_mtp",        {{"target_config.hidden_size hidden_size", 3072}, {"", 1}}, {"target_config.num_experts num_experts", 256},
                           {"target_config.num_experts_per_tok num_experts_per_tok", 8}, softmax(kAlways), kEvery,
                           {.gate_weight = "mlp.gate.weight", .stack = "mtp.mtp_model_layer"}},
  {"k2_horizon",           kOwnSizes,       experts(0),         kOwnTopK,    kHorizon, kSparseStep, kHorizonTensors},
  {"kimi_k2",              sizes(7168, 61), routed(256),        per_tok(8),  grouped(2.5, groups(8, 4)), dense(3), kGate},
  {"llada2_moe",           kOwnSizes,       experts(kRequired), kOwnTopK,    kLlada, dense(0), kExpertBias},
  {"minicpm",              kOwnSizes,       experts(0),         kOwnTopK,    softmax(kAlways), kEvery, kGate},
  {"mistral_large_3",      kOwnSizes,       routed(kRequired),  kOwnTopK,    mistral(groups(1, 1), scale(1)), dense(0), kMistralTensors},
  {kMistralParamsType,     {{"dim"}, {"n_layers"}}, {"moe.num_experts", 0}, {"moe.num_experts_per_tok"}, kMistralParams, {mistral_layers}, kMistralTensors},
  {"moondream3",           {{"config.text.dim dim", 2048}, {"config.text.n_layers n_layers", 24}},
                           {"config.text.moe.n_experts config.text.moe.num_experts moe_num_experts", 64},
                           {"config.text.moe.n_experts_per_tok config.text.moe.experts_per_token moe_experts_per_token", 8},
                           softmax(kAlways), dense(4, "config.text.moe.start_layer moe_start_layer"), kMoondreamTensors},
  {"nemotron4_text",       {{"hidden_size"}, {"", 0}}, routed(kRequired), kOwnTopK, biased({"routed_scaling_factor"}, nemotron_shortcut),
                           {nemotron_layers}, {"moe.gate.weight", "moe.gate.e_score_correction_bias"}},
  {"nomic_bert",           {{"n_embd hidden_size"}, {"n_layer num_hidden_layers"}}, experts(0), {"moe_top_k"}, softmax(kNever), {nomic_layers},
                           {"mlp.router.layer.weight"}},
  {"olmo3moe",             sizes(4096, 32), {"n_routed_experts", 64}, per_tok(4), kOlmo3, {olmo_layers}, {"mlp.router.gate.weight"}},
  {"pangu_ultra_moe",      kOwnSizes,       {"n_routed_experts num_routed_experts"}, kOwnTopK, kPangu,
                           {after_dense, {"first_k_dense_replace num_dense_layers"}},
                           gate_with("mlp.e_score_correction_bias mlp.gate.e_score_correction_bias")},
  {"qwen4_text",           sizes(2048, 40), experts(0),         per_tok(10), softmax(norm(true)), kEvery, kGate},
  {"sdar_moe",             kOwnSizes,       experts(kRequired), kOwnTopK,    softmax(norm(false)), kEvery, kGate},
  {"step3_text",           sizes(7168, 61), {"moe_num_experts", 48}, {"moe_top_k", 3}, softmax({"norm_expert_weight", false}), {listed, {"", 1}}, kStepTensors},
  {"step5",                kOwnSizes,       kStepExperts,       kStepTopK,   kStep5, {listed, {"", 1}}, kStepTensors},
  {"xing4_0",              sizes(3584, 40), routed(64),         per_tok(4),  grouped(2), dense(0), kGate},
  {"xverse",               kOwnSizes,       experts(0),         {"moe_top_k"}, softmax(norm(false)), kEvery, {"mlp.router.weight"}},
};
// clang-format on

}  // namespace

std::span<const Family> engine_families() { return kFamilies; }

}  // namespace moe_router::model
