// From vectors whose lanes are rows to vectors whose lanes are slots. tile.hpp draws both.
#pragma once

#include "cpu/select/network.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

#if HWY_TARGET == HWY_AVX2
// Interleaves words, then pairs, then halves: only the last round crosses AVX2's halves, which is
// slow.
template <int kSlots>
MOER_INLINE void transpose(Lists<kSlots>& block) {
  Ints* at = block.at;
  if constexpr (kSlots > 1) {
    HWY_UNROLL(4)
    for (int i = 0; i < kSlots; i += 2) pair_rows<1>(at[i], at[i + 1], at[i], at[i + 1]);
  }
  if constexpr (kSlots > 2) {
    HWY_UNROLL(2)
    for (int i = 0; i < kSlots; i += 4) {
      const Ints second = at[i + 1];
      pair_rows<2>(at[i], at[i + 2], at[i], at[i + 1]);
      pair_rows<2>(second, at[i + 3], at[i + 2], at[i + 3]);
    }
  }
  // The lower halves now hold rows 0 to 3, and the upper ones rows 4 to 7.
  if constexpr (kSlots == 4) {
    const Ints second = at[1];
    const Ints third = at[2];
    pair_rows<4>(at[0], second, at[0], at[2]);
    pair_rows<4>(third, at[3], at[1], at[3]);
  } else {
    HWY_UNROLL(4)
    for (int i = 0; i < kSlots / 2; ++i) {
      pair_rows<4>(at[i], at[i + kSlots / 2], at[i], at[i + kSlots / 2]);
    }
  }
}
#else
// Splitting even from odd lanes moves one bit of the row from the lane to the vector's index.
template <int kSlots>
MOER_INLINE void transpose([[maybe_unused]] Lists<kSlots>& block) {
#if HWY_TARGET != HWY_SCALAR
  HWY_UNROLL(4)
  for (int rows = 1; kSlots > 1 && rows < kLanes; rows *= 2) {
    Lists<kSlots> split;
    HWY_UNROLL(8)
    for (int i = 0; i < kSlots / 2; ++i) {
      split.at[i] = hn::ConcatEven(kInts, block.at[2 * i + 1], block.at[2 * i]);
      split.at[kSlots / 2 + i] = hn::ConcatOdd(kInts, block.at[2 * i + 1], block.at[2 * i]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kSlots; ++i) block.at[i] = split.at[i];
  }
#endif
}
#endif

// Calls store(offset, vector) for each vector of a tile's `rows`, laid out K slots to a row.
template <int K, class Store>
MOER_INLINE void by_row(const Ints* slots, int rows, const Store& store) {
  constexpr int kBlock = std::min(K, kLanes);
  for (int first = 0; first < K; first += kBlock) {
    Lists<kBlock> block;
    HWY_UNROLL(16)
    for (int i = 0; i < kBlock; ++i) block.at[i] = slots[first + i];
    transpose(block);
    HWY_UNROLL(16)
    for (int i = 0; i < kBlock; ++i) {
      if (i * (kLanes / kBlock) < rows) store(first + i * std::max(K, kLanes), block.at[i]);
    }
  }
}

// Lane i from slots[i mod kSlots].
template <int kSlots>
MOER_INLINE Ints diagonal(const Ints* slots) {
  if constexpr (kSlots == 1) {
    return slots[0];
  } else {
    constexpr int kHalf = kSlots / 2;
    const auto upper = hn::TestBit(hn::Iota(kInts, 0), hn::Set(kInts, kHalf));
    return hn::IfThenElse(upper, diagonal<kHalf>(slots + kHalf), diagonal<kHalf>(slots));
  }
}

// As by_row, for a single row that fills all lanes.
template <int K, class Store>
MOER_INLINE void single_row(const Ints* slots, const Store& store) {
  constexpr int kBlock = std::min(K, kLanes);
  for (int first = 0; first < K; first += kBlock) store(first, diagonal<kBlock>(slots + first));
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
