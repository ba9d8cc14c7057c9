// The cases that the stand-in and the GPU plugins share.
#pragma once

#include <vector>

#include "cases/dispatch.hpp"
#include "cases/generate.hpp"
#include "gpu/select/served.hpp"

namespace moe_router::test {

using conformance::Case;

inline constexpr std::array kFloats{MOER_F32, MOER_BF16, MOER_F16};

constexpr moer_uses kEveryUseButTheGate = simt::kSelectServes.uses & ~simt::kLogitsUses;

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

// The same with exact_gate.
Case exact_gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape);

inline Case in_place(Case test) {
  test.gate_form = conformance::GateForm::kInPlace;
  return test;
}

// Ids that are spread evenly over `experts`, and a few that are empty.
conformance::PlanCase even_plan_case(uint64_t seed, int64_t tokens, int64_t width, int experts,
                                     int64_t block_size,
                                     moer_empty_slots empty_slots = MOER_EMPTY_SLOTS_DROP);

// Dense rows for the right plan of such a case.
conformance::PermuteCase permute_case(const conformance::PlanCase& plan, int64_t hidden_size,
                                      moer_dtype dtype = MOER_BF16);
conformance::CombineCase combine_case(const conformance::PlanCase& plan, int64_t hidden_size,
                                      moer_dtype dtype = MOER_BF16);

}  // namespace moe_router::test
