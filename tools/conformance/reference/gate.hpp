// docs/gate.md, written plainly.
#pragma once

#include <vector>

#include "cases/case.hpp"

namespace moe_router::conformance {

// A gate's tensors, from any call that has them.
struct GateInputs {
  template <class Args>
  GateInputs(const Tensors<Args>& in)
      : hidden_states(in["hidden_states"]), weight(in["gate_weight"]), bias(in["gate_bias"]) {}

  const Tensor& hidden_states;
  const Tensor& weight;
  const Tensor& bias;
};

// A logit in float64, and how far from it a sum of f32 products may lie in any order.
struct GateLogit {
  double value;
  double bound;
};
std::vector<GateLogit> gate_row(const GateInputs& in, int64_t row);

// The logits that `exact_gate` asks for, which also lie within every bound.
Tensor exact_logits(const GateInputs& in);

Tensors<moer_logits_args> reference(const LogitsCase& test);

}  // namespace moe_router::conformance
