// Calls of `experts` of a given size, for the paths that a CPU kernel chooses by size.
#pragma once

#include "cpu_gate/checks.hpp"

namespace moe_router::test {

using conformance::ExpertsCase;

struct LayerShape {
  std::string format;
  int64_t hidden_size, intermediate_size;
  int64_t experts = 1;
  bool transposed = false;
  moer_dtype hidden = MOER_BF16;
};

// Each token has one slot, and expert e gets rows[e] of them. Token t is the same in every call.
ExpertsCase layer_case(const LayerShape& shape, const std::vector<int64_t>& rows);

// Requires the reference's verdict, and returns the output.
conformance::Tensor run_experts(const CpuPlugin& plugin, const ExpertsCase& test, int workers = 1);

}  // namespace moe_router::test
