// What a router will run on.
#pragma once

#include "cpu/isa.hpp"
#include "cpu_amx/matmul.hpp"

namespace moe_router::cpu_amx {

struct Machine {
  simd::Isa isa;  // of selection, and of our own gate kernel
  const char* name;
  std::optional<MatrixUnit> unit;  // none if oneDNN is not used, and then it is not mapped either
  gemm::Bf16Units experts_units;
};

// Throws MOER_UNAVAILABLE without AVX-512, and if `automatic`, without AMX too.
Machine inspect_machine(const kit::Device& device, bool automatic);

}  // namespace moe_router::cpu_amx
