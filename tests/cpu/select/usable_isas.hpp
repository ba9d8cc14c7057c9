#pragma once

#include <vector>

#include "cpu/isa.hpp"

namespace moe_router::simd {

// Those that this CPU has, the best last.
inline std::vector<Isa> usable_isas() {
  const Isa best = choose_isa(kit::Device(kit::sized<moer_device_args>()));
  if (best == Isa::kNeon) return {Isa::kScalar, best};
  std::vector<Isa> isas{Isa::kScalar, Isa::kSse4, Isa::kAvx2, Isa::kAvx512};
  std::erase_if(isas, [best](Isa isa) { return isa > best; });
  return isas;
}

}  // namespace moe_router::simd
