// The element types of weights and panels. A panel holds one 32-bit word in each vector lane.
#pragma once

#include "cpu/gemm/gemm.hpp"
#include "cpu/lanes.hpp"

#define MOER_UNROLL _Pragma("GCC unroll 32")
#define MOER_NO_UNROLL _Pragma("GCC unroll 1")

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

using namespace simd::MOER_ISA;

// bf16 with the two inputs of each word traded. vdpbf16ps adds a word's upper half first, so it
// then sums in the order of K.
struct SwappedBf16 {
  uint16_t bits;
};
struct Fp8 {};
struct Nibble {};  // FP4 or int4, which differ only in the decoder's table

template <class Element>
constexpr int kBits = 8 * sizeof(Element);
template <>
inline constexpr int kBits<Nibble> = 4;

template <class Element>
constexpr bool kIsQuantized = kBits<Element> < 16;

// Inputs in a word. f16 is widened to f32 before it is transposed.
template <class Element>
constexpr int kPerWord = std::is_same_v<Element, F16> ? 1 : 32 / kBits<Element>;

template <class Element>
constexpr int64_t bytes_of(int64_t inputs) {
  return kBits<Element> < 8 ? inputs >> 1 : inputs * (kBits<Element> / 8);
}

// As with_element, for the type of any weight.
template <class Body>
MOER_INLINE void with_weight_element(moer_dtype dtype, const Body& body) {
  if (dtype == MOER_F8_E4M3) return body(static_cast<const Fp8*>(nullptr));
  if (dtype == MOER_FP4X2 || dtype == MOER_INT4X2) return body(static_cast<const Nibble*>(nullptr));
  with_element(dtype, body);
}

MOER_INLINE Ints shift_right(Ints words, int bits) {
  const hn::RebindToUnsigned<decltype(kInts)> logical;
  return hn::BitCast(kInts, hn::ShiftRightSame(hn::BitCast(logical, words), bits));
}

MOER_INLINE Ints swap_halves(Ints words) {
  const hn::RebindToUnsigned<decltype(kInts)> logical;
  return hn::BitCast(kInts, hn::RotateRight<16>(hn::BitCast(logical, words)));
}

// The first or the second of the two bf16 numbers in each lane.
MOER_INLINE Floats widen_half(Ints pairs, int second) {
  return hn::BitCast(kFloats,
                     second ? hn::And(pairs, hn::Set(kInts, -0x10000)) : hn::ShiftLeft<16>(pairs));
}

// The weights of input `k`, from the word that holds it.
template <class Element>
MOER_INLINE Floats weights_in(Ints words, int k) {
  return kPerWord<Element> == 2 ? widen_half(words, k % 2) : hn::BitCast(kFloats, words);
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
