#include "cases/case.hpp"

#include <cstdio>

namespace moe_router::conformance {
namespace {

template <class Tensors, class Fields>
std::string describe_tensors(const Tensors& tensors, const Fields& fields) {
  std::string text;
  for (const auto& field : fields) {
    const Tensor& tensor = tensors.*field.tensor;
    if (!tensor) continue;
    text.append(text.empty() ? "" : ", ").append(field.name).append(" ").append(tensor.describe());
  }
  return text;
}

}  // namespace

std::string describe_settings(const moer_routing& routing) {
  constexpr const char* kScoring[] = {"", "softmax", "sigmoid", "sqrtsoftplus", "none"};
  std::string text = std::string("scoring_func ") + kScoring[routing.scoring_func];
  const auto add = [&](const char* key, double value, double usual) {
    if (value != usual) text.append(", ").append(key).append(" ").append(to_text(value));
  };
  add("num_experts", routing.num_experts, 0);
  add("top_k", routing.top_k, 0);
  text += routing.renormalize != 0 ? ", renormalize true" : ", renormalize false";
  add("renormalize_epsilon", routing.renormalize_epsilon, 1e-20F);
  if (routing.use_correction_bias != 0) text += ", use_correction_bias true";
  add("num_expert_group", routing.num_expert_group, 1);
  add("topk_group", routing.topk_group, 1);
  if (routing.group_score == MOER_GROUP_SCORE_MAX) text += ", group_score max";
  if (routing.group_score == MOER_GROUP_SCORE_TOP2_SUM) text += ", group_score top2_sum";
  add("routed_scaling_factor", routing.routed_scaling_factor, 1);
  add("logit_softcap", routing.logit_softcap, 0);
  add("num_fused_shared_experts", routing.num_fused_shared_experts, 0);
  add("shared_expert_weight", routing.shared_expert_weight, 1);
  add("num_physical_experts", routing.num_physical_experts, routing.num_experts);
  if (routing.replica_choice == MOER_REPLICA_ROW_HASH) text += ", replica_choice row_hash";
  add("padding_id", routing.padding_id, -1);
  return text;
}

moer_uses Case::uses() const {
  moer_uses used = out.ids.dtype == MOER_I64 ? MOER_USE_I64_IDS : 0;
  for (const auto& field : kInputs) used |= in.*field.tensor ? field.use : 0;
  for (const auto& field : kOutputs) used |= out.*field.tensor ? field.use : 0;
  return used;
}

std::string Case::describe() const {
  return "  case " + std::to_string(seed) + ": " + describe_settings(routing) +
         "\n  in: " + describe_tensors(in, kInputs) + (refresh_gate ? ", gate refreshed" : "") +
         "\n  out: " + describe_tensors(out, kOutputs);
}

std::string to_text(double number) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.9g", number);
  return text.data();
}

}  // namespace moe_router::conformance
