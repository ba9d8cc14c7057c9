// plan, permute and combine on a CPU, as the methods that the kit looks for in a backend.
#pragma once

#include "cpu/dispatch/kernel.hpp"
#include "cpu/isa.hpp"

namespace moe_router::cpu_dispatch {

constexpr kit::Served kServes{MOER_USE_PLAN | MOER_USE_NUM_EMPTY_BLOCKS | MOER_USE_PERMUTE |
                              MOER_USE_COMBINE};

class Dispatcher {
 public:
  explicit Dispatcher(simd::Isa isa);

  [[nodiscard]] static kit::WorkspaceNeed plan_workspace(const moer_plan_size_args& args);
  static void plan(const moer_plan_args& args);
  void permute(const moer_permute_args& args) const;
  void combine(const moer_combine_args& args) const;

 private:
  const Kernel& kernel_;
};

}  // namespace moe_router::cpu_dispatch
