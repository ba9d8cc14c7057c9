// The inputs that selection is timed on.
#pragma once

#include <span>

#include "cases/case.hpp"

namespace moe_router::bench {

// kPoolRows rows of N(0, 1) logits, and a correction bias of N(0, 0.05) if the model has one.
conformance::Inputs usual_inputs(const moer_routing& routing, moer_dtype dtype);

// A change to the usual inputs that may slow a kernel down.
struct HardInput {
  const char* name;
  void (*change)(conformance::Tensor& logits, conformance::Tensor& bias);
  bool needs_bias = false;
  moer_dtype dtype = MOER_BF16;
};

std::span<const HardInput> hard_inputs();

}  // namespace moe_router::bench
