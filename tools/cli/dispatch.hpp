// Dispatch for `route --plan` and `bench --stage`.
#pragma once

#include "cases/dispatch.hpp"
#include "command.hpp"
#include "driver/call.hpp"

namespace moe_router::cli {

// The options that shape a plan. They write into `settings`.
Options plan_options(conformance::PlanSettings& settings);

// What an engine does around its experts, here with experts that return their input. Each call
// reads the one before it in the device's memory.
class Stage {
 public:
  // `route` has run. It and the target must outlive this.
  Stage(const conformance::Target& target, const moer_routing& routing,
        const moer_route_args& route, const conformance::PlanSettings& settings,
        conformance::Tensor hidden_states);

  void plan() const { target_.plan(plan_args_); }
  void permute() const { target_.permute(permute_args_); }
  void combine() const { target_.combine(combine_args_); }

 private:
  const conformance::Target& target_;
  conformance::CallOf<moer_plan_args> plan_;
  conformance::CallOf<moer_permute_args> permute_;
  conformance::CallOf<moer_combine_args> combine_;
  moer_plan_args plan_args_;
  moer_permute_args permute_args_;
  moer_combine_args combine_args_;
};

}  // namespace moe_router::cli
