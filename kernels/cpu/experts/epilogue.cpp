#include "cpu/experts/epilogue.hpp"

#include <algorithm>

#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_experts::MOER_ISA {
namespace {

using namespace simd::MOER_ISA;
using L = VectorLanes;

void scale_and_shift(float* sums, int64_t count, float factor, const float* bias) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats result = hn::MulAdd(load_floats(sums + i), L::all(factor), load_floats(bias + i));
    hn::StoreU(result, kFloats, sums + i);
  }
}

void deinterleave(const float* pairs, int64_t count, float* even, float* odd) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats first, second;
    hn::LoadInterleaved2(kFloats, pairs + 2 * i, first, second);
    hn::StoreU(first, kFloats, even + i);
    hn::StoreU(second, kFloats, odd + i);
  }
}

MOER_INLINE Floats silu(Floats x) { return L::mul(x, Exact::sigmoid(x)); }

// x times the normal distribution's integral, by erfc(z) = t exp(p(t) - z²) with t = 2 / (2 + z).
// p is a Chebyshev fit, and erfc's relative error about 1e-7.
MOER_INLINE Floats gelu(Floats x) {
  constexpr float kFit[] = {0.170872778F,  -0.822152234F, 1.48851589F, -1.135204F,  0.278868084F,
                            -0.186288062F, 0.0967841895F, 0.37409196F, 1.00002368F, -1.26551223F};
  const Floats z = L::mul(hn::Abs(x), L::all(0.707106781F));
  const Floats t = L::div(L::all(2), L::add(L::all(2), z));
  Floats fit = L::all(0);
  for (const float coefficient : kFit) fit = L::fma(fit, t, L::all(coefficient));
  const Floats tail = L::mul(L::mul(t, L::all(0.5F)), Exact::exp(L::fma(hn::Neg(z), z, fit)));
  return L::mul(x, L::if_less(x, L::all(0), tail, L::sub(L::all(1), tail)));
}

// (1 + tanh(y)) / 2 is sigmoid(2y).
MOER_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = 2 * 0.797884561F;  // the root of 2 / pi
  const Floats slope = L::fma(L::mul(x, x), L::all(kSlope * 0.044715F), L::all(kSlope));
  return L::mul(x, Exact::sigmoid(L::mul(x, slope)));
}

MOER_INLINE Floats relu2(Floats x) {
  const Floats positive = L::above(x, L::all(0));
  return L::mul(positive, positive);
}

// Without a gate, `g` is the up projection's result and `u` is 1.
MOER_INLINE Floats activated(const kit::Activation& activation, Floats g, Floats u) {
  const Floats limit = L::all(activation.limit);
  const auto clamped = [&]() MOER_LAMBDA { return L::below(L::above(u, hn::Neg(limit)), limit); };
  switch (activation.kind) {
    case MOER_ACTIVATION_SILU: return L::mul(silu(g), u);
    case MOER_ACTIVATION_GELU: return L::mul(gelu(g), u);
    case MOER_ACTIVATION_GELU_TANH: return L::mul(gelu_tanh(g), u);
    case MOER_ACTIVATION_RELU2: return L::mul(relu2(g), u);
    case MOER_ACTIVATION_CLAMP_SILU: return L::mul(silu(L::below(g, limit)), clamped());
    case MOER_ACTIVATION_SILU_CLAMP: return L::mul(L::below(silu(g), limit), clamped());
    case MOER_ACTIVATION_SWIGLU_OAI: {
      const Floats capped = L::below(g, limit);
      const Floats gated = L::mul(capped, Exact::sigmoid(L::mul(capped, L::all(activation.alpha))));
      return L::mul(gated, L::add(clamped(), L::all(1)));
    }
    case MOER_ACTIVATION_SITU:
      return L::mul(L::mul(Exact::softcap(g, activation.limit), Exact::sigmoid(g)),
                    activation.up_limit == 0 ? u : Exact::softcap(u, activation.up_limit));
    default: __builtin_trap();
  }
}

void activate(const kit::Activation& activation, const float* gate, const float* up, int64_t count,
              const kit::View& to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats g = load_floats((gate != nullptr ? gate : up) + i);
    const Floats u = gate != nullptr ? load_floats(up + i) : L::all(1);
    // Clamping would turn a NaN into a number.
    const auto is_number = hn::And(hn::Eq(g, g), hn::Eq(u, u));
    const Floats result = hn::IfThenElse(is_number, activated(activation, g, u), L::add(g, u));
    if (to.dtype == MOER_BF16) {
      store_floats(result, to.row<Bf16>(0) + i);
    } else {
      store_floats(result, to.row<float>(0) + i);
    }
  }
}

void accumulate(float* total, const float* row, int64_t count, float weight) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats result = hn::MulAdd(load_floats(row + i), L::all(weight), load_floats(total + i));
    hn::StoreU(result, kFloats, total + i);
  }
}

void store(const float* total, int64_t count, const kit::View& to) {
  with_element(to.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    Element* row = to.row<Element>(0);
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) store_floats(load_floats(total + i), row + i);
    if (i == count) return;
    Element tail[kLanes];
    store_floats(load_floats(total + i), tail);
    std::copy_n(tail, count - i, row + i);
  });
}

}  // namespace

extern const Epilogue kEpilogue{scale_and_shift, deinterleave, activate, accumulate, store};

}  // namespace moe_router::cpu_experts::MOER_ISA
HWY_AFTER_NAMESPACE();
