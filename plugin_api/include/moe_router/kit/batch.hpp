// From a call's arguments to the flat value that a kernel takes.
#pragma once

#include <algorithm>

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

inline Stack stack_of(const moer_stack& stack) {
  const auto stride = [&](int axis) { return axis < stack.rank ? stack.strides[axis] : 0; };
  return {stack.data, stack.dtype, stride(0), stride(1), stride(2)};
}

inline Projection projection_of(const moer_projection* given) {
  if (given == nullptr) return {};
  Projection projection{stack_of(given->weight), stack_of(given->scales), stack_of(given->bias),
                        stack_of(given->multiplier)};
  const int64_t outputs = projection.outputs = given->weight.shape[1];
  const int64_t inputs = projection.inputs =
      given->weight.shape[2] * dtype_row(given->weight.dtype).values;
  projection.block_outputs = projection.scales ? std::min(given->block[0], outputs) : outputs;
  projection.block_inputs = projection.scales ? std::min(given->block[1], inputs) : inputs;
  // An axis of one element may come with any stride.
  if (given->weight.shape[2] == 1) projection.weight.input_stride = 1;
  if (outputs == 1) projection.weight.output_stride = 1;
  return projection;
}

inline ExpertsBatch batch_of(const moer_experts_args& args) {
  ExpertsBatch batch;
  batch.tokens = args.ids->shape[0];
  batch.width = args.ids->shape[1];
  batch.hidden_size = args.hidden_states->shape[1];
  batch.intermediate_size = args.up_proj->weight.shape[1];
  batch.num_experts = static_cast<int32_t>(args.up_proj->weight.shape[0]);
  batch.map_size = args.expert_map != nullptr ? args.expert_map->shape[0] : -1;
  batch.workers = args.pool != nullptr ? args.pool->num_workers : 1;
  batch.weights_on_input = args.weights_on_input != 0;
  batch.activation = {args.activation, args.limit, args.up_limit, args.alpha};
  batch.gate_proj = projection_of(args.gate_proj);
  batch.up_proj = projection_of(args.up_proj);
  batch.down_proj = projection_of(args.down_proj);
  set_views(batch, args);
  return batch;
}

}  // namespace moe_router::kit
