// Estimates of the scoring functions, with bounds on their error, for the screen.
//
// plus(z, addend) is about kScale * score + kShift + addend, for any z, NaN included. With an
// addend of 0 it is within kAbsoluteError + kRelativeError * kScale * score of that, where score is
// the exact arithmetic's. The coefficients are minimax fits, and tests/cpu/select checks the
// bounds. An estimate may differ between CPUs, but no result depends on it.
#pragma once

#include "cpu/select/bundle.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// The relative error that the instruction set allows its estimate of 1 / sqrt(x).
constexpr float kInverseRootError = kTarget == HWY_SSE4 || kTarget == HWY_AVX2 ? 0x1.8p-12F
                                    : kTarget == HWY_SCALAR                    ? 0x1p-22F
                                                                               : 0x1p-14F;

MOER_INLINE Floats inverse_root(Floats x) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Div(hn::Set(kFloats, 1.0F), VectorLanes::sqrt(x));
#elif HWY_ARCH_X86
  return hn::ApproximateReciprocalSqrt(x);
#else
  // NEON's estimate has 8 bits, and a Newton step doubles them.
  const Floats root = hn::ApproximateReciprocalSqrt(x);
  const Floats half = hn::Mul(root, hn::Set(kFloats, 0.5F));
  return hn::Mul(root, hn::NegMulAdd(hn::Mul(x, root), half, hn::Set(kFloats, 1.5F)));
#endif
}

// Fused only where that is free.
MOER_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return hn::MulAdd(a, b, c); }

// 2 sigmoid(z) - 1 = tanh(z / 2) = sinh / sqrt(sinh^2 + 1), with a quintic for a multiple of sinh.
struct CheapSigmoid {
  static constexpr float kScale = 2;
  static constexpr float kShift = -1;
  static constexpr float kAbsoluteError = 1.7e-4F + kInverseRootError;
  static constexpr float kRelativeError = 0;

  static MOER_INLINE Floats exact(Floats z) { return Exact::sigmoid(z); }

  static MOER_INLINE Bundle plus(Bundle z, Bundle addend) {
    using L = BundleLanes;
    z = L::below(L::above(z, L::all(-24.0F)), L::all(24.0F));
    const Bundle quadratic = each<mul_add>(z, z, L::all(32.281852F));
    const Bundle sinh = L::mul(z, each<mul_add>(quadratic, quadratic, L::all(538.02616F)));
    const Bundle cosh_squared = each<mul_add>(sinh, sinh, L::all(9969623.0F));
    return each<mul_add>(sinh, each<inverse_root>(cosh_squared), addend);
  }
};

// softplus(z) = max(z, 0) + log1p(exp(-|z|)), with a quintic for the last term's eighth root.
struct CheapSqrtSoftplus {
  static constexpr float kScale = 1;
  static constexpr float kShift = 0;
  static constexpr float kAbsoluteError = 5.7e-4F;
  static constexpr float kRelativeError = 1e-6F + kInverseRootError;

  static MOER_INLINE Floats exact(Floats z) { return Exact::sqrtsoftplus(Exact::clean(z)); }

  static MOER_INLINE Bundle plus(Bundle z, Bundle addend) {
    using L = BundleLanes;
    const Bundle x = L::above(L::minus_abs(z), L::all(-14.0F));
    Bundle root = each<mul_add>(L::all(-3.7471528e-6F), x, L::all(-1.3719704e-4F));
    root = each<mul_add>(root, x, L::all(-1.6867258e-3F));
    root = each<mul_add>(root, x, L::all(-4.8672741e-3F));
    root = each<mul_add>(root, x, L::all(8.7223943e-2F));
    root = each<mul_add>(root, x, L::all(0.95537531F));
    root = L::mul(root, root);
    root = L::mul(root, root);
    const Bundle positive = L::below(L::above(z, L::all(0.0F)), L::all(kit::kHighest));
    const Bundle softplus = each<mul_add>(root, root, positive);
    return each<mul_add>(softplus, each<inverse_root>(softplus), addend);
  }
};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
