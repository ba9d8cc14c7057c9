#include "dispatch.hpp"

namespace moe_router::cli {
namespace {

using conformance::Tensor;

// Stands in for a tensor that another call will bring.
Tensor shaped_like(const moer_tensor& view) {
  return Tensor::matrix(view.dtype, view.shape[0], view.shape[1]);
}

}  // namespace

Options plan_options(conformance::PlanSettings& settings) {
  return {integer("--block-size", "B", "Pad each expert's rows to a multiple of this (default 1)",
                  settings.block_size, 1, MOER_MAX_BLOCK_SIZE),
          integer("--plan-experts", "L", "The experts that the plan sorts by (default: every id)",
                  settings.num_experts, 1, MOER_MAX_PLAN_EXPERTS),
          {"--empty-slots", "MODE", "drop (the default), or first for a run of their own",
           [&settings](const std::string& value) {
             index_of_choice("--empty-slots", value, {"drop", "first"});
             settings.empty_slots =
                 value == "first" ? MOER_EMPTY_SLOTS_FIRST : MOER_EMPTY_SLOTS_DROP;
           }}};
}

Stage::Stage(const conformance::Target& target, const moer_routing& routing,
             const moer_route_args& route, const conformance::PlanSettings& settings,
             Tensor hidden_states)
    : target_(target),
      plan_(conformance::plan_case(routing, shaped_like(*route.ids), settings), target),
      permute_(conformance::permute_case(routing, std::move(hidden_states), plan_.test().out),
               target),
      combine_(conformance::combine_case(
                   routing,
                   Tensor::matrix(permute_.args().rows->dtype, 0, permute_.args().rows->shape[1]),
                   shaped_like(*route.weights), plan_.test().out),
               target),
      plan_args_(plan_.args()),
      permute_args_(permute_.args()),
      combine_args_(combine_.args()) {
  plan_args_.ids = route.ids;
  permute_args_.sorted_slots = plan_args_.sorted_slots;
  permute_args_.num_padded = plan_args_.num_padded;
  combine_args_.expert_outputs = permute_args_.rows;
  combine_args_.weights = route.weights;
  combine_args_.slot_rows = plan_args_.slot_rows;
  combine_args_.offsets = plan_args_.offsets;
  plan();
  permute();
}

}  // namespace moe_router::cli
