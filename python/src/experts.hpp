// The binding of `experts`: its projections as the ABI's stacks, which are never copies.
#pragma once

#include "operations.hpp"

namespace moe_router::python {

template <>
struct Binding<moer_experts_args> : BindingDefaults {
  // By Operation's kProjections, then by kit::kProjectionParts.
  static constexpr std::array<std::string_view, 12> kExtraInputs{
      "gate_proj.weight", "gate_proj.scales", "gate_proj.bias", "gate_proj.multiplier",
      "up_proj.weight",   "up_proj.scales",   "up_proj.bias",   "up_proj.multiplier",
      "down_proj.weight", "down_proj.scales", "down_proj.bias", "down_proj.multiplier"};
  // Three for each projection come first. `fused` is "concatenated" or "interleaved" where up_proj
  // holds the gate too, and `transposed` is 1 for weights of shape [L, K, N]. Those two spare the
  // adapters a view of each tensor at each call.
  // clang-format off
  static constexpr std::array<std::string_view, 16> kOptions{
      "gate_proj.packed", "gate_proj.block_n", "gate_proj.block_k",
      "up_proj.packed",   "up_proj.block_n",   "up_proj.block_k",
      "down_proj.packed", "down_proj.block_n", "down_proj.block_k",
      "activation", "limit", "up_limit", "alpha", "weights_on_input", "fused", "transposed"};
  // clang-format on

  void complete(moer_experts_args& args, const Filling& filling);
  [[nodiscard]] double cost(const checks::Sizes& sizes) const;

 private:
  std::array<moer_projection, 3> projections_;
};

}  // namespace moe_router::python
