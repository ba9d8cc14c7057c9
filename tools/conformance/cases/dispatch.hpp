// Cases of plan, permute and combine from given tensors. draw_case makes seeded ones.
#pragma once

#include "cases/case.hpp"

namespace moe_router::conformance {

struct PlanSettings {
  int64_t block_size = 1;
  int64_t num_experts = 0;  // 0 for P + n
  moer_empty_slots empty_slots = MOER_EMPTY_SLOTS_DROP;
};

// These have every output of ABI 1.1, dense and in its usual length.
PlanCase plan_case(const moer_routing& routing, Tensor ids, const PlanSettings& settings = {});
PermuteCase permute_case(const moer_routing& routing, Tensor hidden_states, const Plan& plan);
CombineCase combine_case(const moer_routing& routing, Tensor expert_outputs, Tensor weights,
                         const Plan& plan);

}  // namespace moe_router::conformance
