// Short names for what many families' rows share.
#pragma once

#include "model/families.hpp"

namespace moe_router::model {

// ---- Keys. The publisher's name comes first, and then those that transformers takes for it. ----

constexpr std::nullopt_t kRequired = std::nullopt;
using Default = std::optional<int64_t>;

constexpr Sizes sizes(Default hidden, Default layers) {
  return {{"hidden_size", hidden}, {"num_hidden_layers", layers}};
}
constexpr Count experts(Default count) { return {"num_experts", count}; }
constexpr Count local(Default count) { return {"num_local_experts", count}; }
constexpr Count experts_or_local(Default count) { return {"num_experts num_local_experts", count}; }
constexpr Count local_or_experts(Default count) { return {"num_local_experts num_experts", count}; }
constexpr Count routed(Default count) { return {"n_routed_experts num_local_experts", count}; }
constexpr Count any_routed(Default count) {
  return {"n_routed_experts num_local_experts num_experts", count};
}
constexpr Count per_tok(Default count) { return {"num_experts_per_tok", count}; }

constexpr Flag kAlways{"", true};
constexpr Flag kNever{"", false};
constexpr Flag norm(bool otherwise) { return {"norm_topk_prob", otherwise}; }
constexpr Number scale(double otherwise) { return {"routed_scaling_factor", otherwise}; }
constexpr Groups groups(int64_t count, int64_t kept) {
  return {{"n_group", count}, {"topk_group", kept}};
}

// ---- Rules ----

constexpr Word kSoftmax{"", "softmax"};
constexpr Word kSigmoid{"", "sigmoid"};

constexpr Rule softmax(Flag renormalize, Quirk quirk = nullptr) {
  return {.scoring = kSoftmax, .renormalize = renormalize, .quirk = quirk};
}
constexpr Rule sigmoid(Flag renormalize) {
  return {.scoring = kSigmoid, .renormalize = renormalize};
}
constexpr Rule biased(Number factor, Quirk quirk = nullptr, Word scoring = kSigmoid) {
  return {.scoring = scoring, .bias = kAlways, .scale = factor, .quirk = quirk};
}
// DeepSeek-V3's rule, which many families share.
constexpr Rule grouped(double factor, Groups layout = groups(1, 1), Flag renormalize = norm(true)) {
  return {.scoring = kSigmoid,
          .renormalize = renormalize,
          .bias = kAlways,
          .groups = layout,
          .scale = scale(factor)};
}
constexpr Rule kDeepSeekV4 = biased(scale(1.5), nullptr, {"scoring_func", "sqrtsoftplus"});

// ---- Layers ----

constexpr Layers kEvery{every_layer};
constexpr Layers kSparseStep{sparse_step, {"", 0}};
constexpr Layers dense(int64_t count, std::string_view key = "first_k_dense_replace") {
  return {after_dense, {key, count}};
}

// ---- Tensors ----

constexpr Tensors kGate{"mlp.gate.weight", "mlp.gate.e_score_correction_bias"};
constexpr Tensors gate_with(std::string_view correction_bias) {
  return {kGate.gate_weight, correction_bias};
}
constexpr Tensors kExpertBias = gate_with("mlp.gate.expert_bias mlp.gate.e_score_correction_bias");
constexpr Tensors kDeepSeekV4Tensors{
    .gate_weight = "ffn.gate.weight mlp.gate.weight",
    .correction_bias = "ffn.gate.bias mlp.gate.e_score_correction_bias",
    .token_to_experts = "ffn.gate.tid2eid mlp.gate.tid2eid",
    .note =
        "these tensors route text tokens; image tokens pick by ffn.gate.bias_vl, in hash layers "
        "too: pass it as image_bias",
    .note_needs = "vision_n_layers vision_config"};

}  // namespace moe_router::model
