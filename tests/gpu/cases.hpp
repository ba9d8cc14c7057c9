// The cases that the stand-in and the GPU plugins share.
#pragma once

#include <vector>

#include "cases/generate.hpp"
#include "moe_router/kit/backend.hpp"

namespace moe_router::test {

using conformance::Case;

inline constexpr std::array kFloats{MOER_F32, MOER_BF16, MOER_F16};

constexpr moer_uses kEveryUseButTheGate =
    kit::kAllUses & ~(MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT);

struct GateShape {
  int64_t tokens, hidden_size;
  moer_dtype hidden_dtype, weight_dtype;
};

inline bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

// Renormalized, with a correction bias unless it is softmax. Half of the groups are kept.
moer_routing settings(int experts, int top_k, moer_scoring_func scoring_func, int groups = 1);

// Settings that between them take every kernel at this warp width, with and without groups.
std::vector<moer_routing> settings_for_each_kernel(int width);

// Dense N(0, 1) logits of `dtype`, and an f32 bias if the settings have one.
Case plain_case(uint64_t seed, const moer_routing& routing, int64_t tokens, moer_dtype dtype);

// The same through a gate with a bias, with the logits output and a count of valid tokens.
Case gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape);

}  // namespace moe_router::test
