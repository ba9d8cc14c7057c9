// From a call's arguments to the flat value that a kernel takes.
#pragma once

#include "moe_router/kit/contract.hpp"

namespace moe_router::kit {

// Sets each view of `flat`.
template <class Args>
inline MOER_ROW_VISITOR void set_views(typename Operation<Args>::Flat& flat, const Args& args) {
  all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    if constexpr (decltype(at)::kRow.view != nullptr) {
      flat.*at.kRow.view = view_of(args.*at.kRow.member);
    }
    return true;
  });
}

// With a gate, `logits` is left for the backend to point at what it computes.
inline Batch batch_of(const moer_routing& routing, const moer_route_args& args) {
  Batch batch;
  batch.routing = routing;
  batch.tokens = args.weights->shape[0];
  batch.vocabulary = args.token_to_experts != nullptr ? args.token_to_experts->shape[0] : 0;
  batch.max_replicas = args.logical_to_physical != nullptr ? args.logical_to_physical->shape[1] : 0;
  if (args.bias_index != nullptr) batch.bias_rows = args.correction_bias->shape[0];
  set_views(batch, args);
  return batch;
}

inline PlanBatch batch_of(const moer_plan_args& args) {
  PlanBatch batch;
  batch.tokens = args.ids->shape[0];
  batch.width = args.ids->shape[1];
  batch.slots = static_cast<int32_t>(batch.tokens * batch.width);
  batch.num_experts = static_cast<int32_t>(args.num_experts);
  batch.block_size = static_cast<int32_t>(args.block_size);
  batch.empty_first = args.empty_slots == MOER_EMPTY_SLOTS_FIRST;
  batch.map_size = args.expert_map != nullptr ? args.expert_map->shape[0] : -1;
  batch.num_rows = args.sorted_slots != nullptr ? args.sorted_slots->shape[0] : 0;
  batch.num_blocks = args.block_experts != nullptr ? args.block_experts->shape[0] : 0;
  set_views(batch, args);
  return batch;
}

inline PermuteBatch batch_of(const moer_permute_args& args) {
  PermuteBatch batch;
  batch.num_rows = args.rows->shape[0];
  batch.columns = args.rows->shape[1];
  batch.width = args.slots_per_token;
  batch.slots = static_cast<int32_t>(args.hidden_states->shape[0] * batch.width);
  set_views(batch, args);
  return batch;
}

inline CombineBatch batch_of(const moer_combine_args& args) {
  CombineBatch batch;
  batch.tokens = args.slot_rows->shape[0];
  batch.width = args.slot_rows->shape[1];
  batch.columns = args.output->shape[1];
  batch.num_rows = args.expert_outputs->shape[0];
  batch.num_experts = args.offsets->shape[0] - 1;
  set_views(batch, args);
  return batch;
}

}  // namespace moe_router::kit
