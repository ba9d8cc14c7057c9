// Cases of plan, permute and combine: from given tensors, or seeded.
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

struct DispatchOptions {
  int64_t max_elements = 1 << 20;  // roughly bounds each tensor; few cases come near it
  moer_uses uses = 0;              // the outputs of later ABIs that a plan may ask for
};

// One seed gives the same case on every machine. Dispatch reads none of a router's settings here,
// so any router can take these. Most of permute's and combine's come from a real plan, and some
// hold any numbers at all.
PlanCase make_plan_case(uint64_t seed, const DispatchOptions& options = {});
PermuteCase make_permute_case(uint64_t seed, const DispatchOptions& options = {});
CombineCase make_combine_case(uint64_t seed, const DispatchOptions& options = {});

}  // namespace moe_router::conformance
