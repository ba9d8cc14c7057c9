// The exact arithmetic on several vectors, interleaved. An exponential is one long chain of
// dependent operations, and a CPU does not look far enough ahead to overlap such chains by itself.
#pragma once

#include <algorithm>

#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_SSE4
constexpr int kBundled = 1;  // calls to the C library's fma set the pace here
#else
constexpr int kBundled = 4;
#endif

struct Bundle {
  MOER_INLINE Bundle() {}  // an implicit one would lack the target attributes that NEON's needs
  Floats part[kBundled];
};

template <auto Operation, class... Bundles>
MOER_INLINE Bundle each(const Bundles&... operands) {
  Bundle result;
  HWY_UNROLL(4)
  for (int i = 0; i < kBundled; ++i) result.part[i] = Operation(operands.part[i]...);
  return result;
}

struct BundleLanes {
  using Value = Bundle;
  using One = VectorLanes;

  static MOER_INLINE Bundle all(Floats value) {
    Bundle result;
    HWY_UNROLL(4)
    for (Floats& part : result.part) part = value;
    return result;
  }
  static MOER_INLINE Bundle all(float value) { return all(One::all(value)); }
  static MOER_INLINE Bundle add(Bundle a, Bundle b) { return each<One::add>(a, b); }
  static MOER_INLINE Bundle sub(Bundle a, Bundle b) { return each<One::sub>(a, b); }
  static MOER_INLINE Bundle mul(Bundle a, Bundle b) { return each<One::mul>(a, b); }
  static MOER_INLINE Bundle div(Bundle a, Bundle b) { return each<One::div>(a, b); }
  static MOER_INLINE Bundle fma(Bundle a, Bundle b, Bundle c) { return each<One::fma>(a, b, c); }
  static MOER_INLINE Bundle sqrt(Bundle a) { return each<One::sqrt>(a); }
  static MOER_INLINE Bundle above(Bundle a, Bundle limit) { return each<One::above>(a, limit); }
  static MOER_INLINE Bundle below(Bundle a, Bundle limit) { return each<One::below>(a, limit); }
  static MOER_INLINE Bundle if_less(Bundle a, Bundle b, Bundle yes, Bundle no) {
    return each<One::if_less>(a, b, yes, no);
  }
  static MOER_INLINE Bundle minus_abs(Bundle a) { return each<One::minus_abs>(a); }
  static MOER_INLINE Bundle to_exponent(Bundle a) { return each<One::to_exponent>(a); }
};

using BundleExact = ExactLanes<BundleLanes>;

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
