// Sums and maxima across lanes, in kit::ordered_sum's order.
#pragma once

#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

MOER_INLINE Floats higher(Floats a, Floats b) { return hn::Max(a, b); }

// Folds each run of kRun lanes by halves, and leaves the result in all of them.
template <auto Join, int kRun>
MOER_INLINE Floats fold_lanes(Floats values) {
  if constexpr (kRun > 1) {
    return fold_lanes<Join, kRun / 2>(Join(values, swap_lanes<kRun / 2>(values)));
  }
  return values;
}

// The same for runs that may span several vectors.
template <auto Join, int kRun>
MOER_INLINE Floats fold(const Floats* values) {
  if constexpr (kRun <= kLanes) {
    return fold_lanes<Join, kRun>(values[0]);
  } else {
    constexpr int kHalf = kRun / kLanes / 2;
    Floats joined[kHalf];
    HWY_UNROLL(4)
    for (int i = 0; i < kHalf; ++i) joined[i] = Join(values[i], values[i + kHalf]);
    return fold<Join, kRun / 2>(joined);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
