// `experts` on a CPU, as the methods that the kit looks for in a backend.
#pragma once

#include "cpu/experts/epilogue.hpp"
#include "cpu/gemm/gemm.hpp"

namespace moe_router::cpu_experts {

constexpr kit::Served kServes{MOER_USE_EXPERTS};

struct Kernels {
  const gemm::Kernel& gemm;
  const Epilogue& epilogue;
  gemm::Bf16Units units;
};

class Experts {
 public:
  Experts(simd::Isa isa, const gemm::Bf16Units& units);

  [[nodiscard]] static kit::WorkspaceNeed experts_workspace(const moer_experts_args& args);
  void experts(const moer_experts_args& args) const;

 private:
  Kernels kernels_;
};

}  // namespace moe_router::cpu_experts
