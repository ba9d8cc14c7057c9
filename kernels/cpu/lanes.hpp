// Vectors for the instruction set that this file is being compiled for (MOER_ISA).
//
// Code that uses them stands between HWY_BEFORE_NAMESPACE() and HWY_AFTER_NAMESPACE(), in a
// namespace that ends in MOER_ISA, with its #include lines before both. Lambdas need HWY_ATTR,
// or MOER_LAMBDA, which also inlines them: a call would pass their vectors through memory.
#pragma once

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "moe_router/kit/exact.hpp"

#define MOER_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kTarget = HWY_TARGET;

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));

// Element types of the 16-bit formats.
struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

// Calls `body` with a null pointer to the element type of a dtype of kit::kFloat. The host lets no
// other type reach a tensor that is read this way.
template <class Body>
MOER_INLINE void with_element(moer_dtype dtype, const Body& body) {
  if (dtype == MOER_BF16) return body(static_cast<const Bf16*>(nullptr));
  if (dtype == MOER_F32) return body(static_cast<const float*>(nullptr));
  if (dtype != MOER_F16) __builtin_trap();
  body(static_cast<const F16*>(nullptr));
}

#if HWY_TARGET == HWY_SCALAR
MOER_INLINE Ints load_words(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return hn::Set(kInts, word);
}

MOER_INLINE void store_words(Ints words, std::byte* to) {
  std::memcpy(to, &words.raw, sizeof(Ints));
}
#else
// As bytes, since a word may lie at any address, and may be a float.
constexpr hn::Repartition<uint8_t, decltype(kInts)> kBytes;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

MOER_INLINE Ints load_words(const void* from) {
  return hn::BitCast(kInts, hn::LoadU(kBytes, static_cast<const uint8_t*>(from)));
}

MOER_INLINE void store_words(Ints words, std::byte* to) {
  hn::Store(hn::BitCast(kBytes, words), kBytes, reinterpret_cast<uint8_t*>(to));
}
#endif

MOER_INLINE Ints load_16_bits(const uint16_t* from) {
  return hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<uint16_t, decltype(kInts)>(), from));
}

// Each loads kLanes elements, at any alignment.
MOER_INLINE Floats load_floats(const float* from) { return hn::LoadU(kFloats, from); }

MOER_INLINE Floats load_floats(const Bf16* from) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(load_16_bits(&from->bits)));
}

MOER_INLINE Floats load_floats(const F16* from) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_SSE4
  // Highway's emulation turns infinities and NaN into numbers.
  HWY_ALIGN float wide[kLanes];
  for (int i = 0; i < kLanes; ++i) wide[i] = kit::from_f16(from[i].bits);
  return hn::Load(kFloats, wide);
#else
  const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
  return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
#endif
}

MOER_INLINE Floats with_one_nan(Floats values) {
  const Floats nan = hn::BitCast(kFloats, hn::Set(kInts, kit::kNanBits));
  return hn::IfThenElse(hn::Eq(values, values), values, nan);
}

// To nearest even, in each lane's low half.
MOER_INLINE Ints round_to_bf16(Floats values) {
  const hn::RebindToUnsigned<decltype(kInts)> words;
  const auto bits = hn::BitCast(words, with_one_nan(values));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  return hn::BitCast(kInts,
                     hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(words, 0x7FFF)), odd)));
}

// Each rounds kLanes values to nearest even, and stores them at any alignment. Every NaN becomes
// the same one.
MOER_INLINE void store_floats(Floats values, float* to) {
  hn::StoreU(with_one_nan(values), kFloats, to);
}

MOER_INLINE void store_floats(Floats values, Bf16* to) {
  const hn::Rebind<uint16_t, decltype(kInts)> halves;
  hn::StoreU(hn::DemoteTo(halves, round_to_bf16(values)), halves, &to->bits);
}

MOER_INLINE void store_floats(Floats values, F16* to) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_SSE4
  // Highway's emulation truncates.
  HWY_ALIGN float wide[kLanes];
  hn::Store(with_one_nan(values), kFloats, wide);
  for (int i = 0; i < kLanes; ++i) to[i].bits = kit::to_f16(wide[i]);
#else
  const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
  hn::StoreU(hn::DemoteTo(halves, with_one_nan(values)), halves,
             reinterpret_cast<hwy::float16_t*>(to));
#endif
}

// Trades each lane i for lane i ^ kDistance.
template <int kDistance, class Vector>
MOER_INLINE Vector swap_lanes(Vector values) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kDistance == 1) return hn::Shuffle2301(values);
  if constexpr (kDistance == 2) return hn::Shuffle1032(values);
  if constexpr (kDistance == 4) return hn::SwapAdjacentBlocks(values);
  if constexpr (kDistance == 8) return hn::ConcatLowerUpper(hn::DFromV<Vector>(), values, values);
#endif
  return values;
}

// kit::ScalarLanes, a vector at a time.
struct VectorLanes {
  using Value = Floats;
  static MOER_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
  static MOER_INLINE Floats add(Floats a, Floats b) { return hn::Add(a, b); }
  static MOER_INLINE Floats sub(Floats a, Floats b) { return hn::Sub(a, b); }
  static MOER_INLINE Floats mul(Floats a, Floats b) { return hn::Mul(a, b); }
  static MOER_INLINE Floats div(Floats a, Floats b) { return hn::Div(a, b); }

  static MOER_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_SSE4
    // Highway's MulAdd rounds twice here.
    HWY_ALIGN float lanes[3][kLanes];
    hn::Store(a, kFloats, lanes[0]);
    hn::Store(b, kFloats, lanes[1]);
    hn::Store(c, kFloats, lanes[2]);
    for (int i = 0; i < kLanes; ++i) lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
    return hn::Load(kFloats, lanes[0]);
#else
    return hn::MulAdd(a, b, c);
#endif
  }

#if HWY_TARGET == HWY_SCALAR
  // Highway's scalar Sqrt is an approximation in some releases.
  static MOER_INLINE Floats sqrt(Floats a) { return all(std::sqrt(hn::GetLane(a))); }
#else
  static MOER_INLINE Floats sqrt(Floats a) { return hn::Sqrt(a); }
#endif

#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  // x86's maximum and minimum give their second operand for NaN and for equal values.
  static MOER_INLINE Floats above(Floats a, Floats limit) { return hn::Max(a, limit); }
  static MOER_INLINE Floats below(Floats a, Floats limit) { return hn::Min(a, limit); }
#else
  static MOER_INLINE Floats above(Floats a, Floats limit) { return if_less(limit, a, a, limit); }
  static MOER_INLINE Floats below(Floats a, Floats limit) { return if_less(a, limit, a, limit); }
#endif

  static MOER_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
    return hn::IfThenElse(hn::Lt(a, b), yes, no);
  }
  static MOER_INLINE Floats zero_if_nan(Floats a) { return hn::IfThenElseZero(hn::Eq(a, a), a); }
  static MOER_INLINE Floats minus_abs(Floats a) { return hn::Or(a, all(-0.0F)); }
  static MOER_INLINE Floats with_sign_of(Floats a, Floats sign) { return hn::CopySign(a, sign); }
  static MOER_INLINE Floats to_exponent(Floats a) {
    return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, a)));
  }
};

#include "moe_router/kit/exact_lanes.inc"

using Exact = ExactLanes<VectorLanes>;

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
