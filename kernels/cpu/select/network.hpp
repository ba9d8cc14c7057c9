// Sorting networks on whole vectors: each lane keeps its own best K, with no branch on the data.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// In each lane, K values with the highest first.
template <int K>
struct Lists {
  MOER_INLINE Lists() {}  // an implicit one would lack the target attributes that NEON's needs
  Ints at[K];
};

// Longer lists are handled in calls on halves, which keeps the code small.
constexpr int kMaxUnrolled = 16;

MOER_INLINE void order(Ints& high, Ints& low) {
  const Ints smaller = hn::Min(high, low);
  high = hn::Max(high, low);
  low = smaller;
}

template <void (*Network)(Ints*)>
HWY_NOINLINE void call(Ints* values) {
  Network(values);
}

// Sorts values that rise and then fall, or the reverse.
template <int K>
MOER_INLINE void sort_bitonic(Ints* values) {
  if constexpr (K > 1) {
    HWY_UNROLL(16)
    for (int i = 0; i < K / 2; ++i) order(values[i], values[i + K / 2]);
    if constexpr (K > kMaxUnrolled) {
      call<sort_bitonic<K / 2>>(values);
      call<sort_bitonic<K / 2>>(values + K / 2);
    } else {
      sort_bitonic<K / 2>(values);
      sort_bitonic<K / 2>(values + K / 2);
    }
  }
}

// Batcher's odd-even merge of the two sorted halves of every kStep-th value.
template <int K, int kStep = 1>
MOER_INLINE void merge_halves(Ints* values) {
  if constexpr (2 * kStep == K) {
    order(values[0], values[kStep]);
  } else {
    merge_halves<K, 2 * kStep>(values);
    merge_halves<K, 2 * kStep>(values + kStep);
    HWY_UNROLL(16)
    for (int i = kStep; i < K - kStep; i += 2 * kStep) order(values[i], values[i + kStep]);
  }
}

template <int K>
MOER_INLINE void sort(Ints* values) {
  if constexpr (K > kMaxUnrolled) {
    call<sort<K / 2>>(values);
    call<sort<K / 2>>(values + K / 2);
    call<merge_halves<K>>(values);
  } else if constexpr (K > 1) {
    sort<K / 2>(values);
    sort<K / 2>(values + K / 2);
    merge_halves<K>(values);
  }
}

// Leaves in `best` the best K of both.
template <int K>
MOER_INLINE void keep_best(Lists<K>& best, const Lists<K>& other) {
  HWY_UNROLL(16)
  for (int i = 0; i < K; ++i) best.at[i] = hn::Max(best.at[i], other.at[K - 1 - i]);
  sort_bitonic<K>(best.at);
}

#if HWY_TARGET != HWY_SCALAR
// `a` and `b` each hold kRows rows, repeating across the lanes. Makes two vectors that both hold
// the 2 * kRows rows in that way, and between them have every lane of `a` and `b`.
template <int kRows>
MOER_INLINE void pair_rows(Ints a, Ints b, Ints& first, Ints& second) {
  if constexpr (kRows == 1) {
    first = hn::InterleaveLower(kInts, a, b);
    second = hn::InterleaveUpper(kInts, a, b);
  } else if constexpr (kRows == 2) {
    const hn::Repartition<uint64_t, decltype(kInts)> pairs;
    first = hn::BitCast(kInts,
                        hn::InterleaveLower(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
    second = hn::BitCast(kInts,
                         hn::InterleaveUpper(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
  } else if constexpr (2 * kRows == kLanes) {
    first = hn::ConcatLowerLower(kInts, b, a);
    second = hn::ConcatUpperUpper(kInts, b, a);
  } else {
    first = hn::OddEvenBlocks(b, a);
    second = hn::SwapAdjacentBlocks(hn::OddEvenBlocks(a, b));
  }
}
#else
template <int kRows>
void pair_rows(Ints a, Ints b, Ints& first, Ints& second);  // one lane never calls it
#endif

// Merges half of the lanes of each row in `a` and `b` into the other half, and packs the rows.
template <int kRows, int K>
MOER_INLINE Lists<K> merge_rows(const Lists<K>& a, const Lists<K>& b) {
  Lists<K> first = a;
  Lists<K> second;
  HWY_UNROLL(8)
  for (int i = 0; i < K; ++i) pair_rows<kRows>(a.at[i], b.at[i], first.at[i], second.at[i]);
  keep_best(first, second);
  return first;
}

// Merges the lanes of each of the kRows rows in `best`, and leaves a row's best K in all its lanes.
template <int kRows, int K>
MOER_INLINE void merge_own_lanes(Lists<K>& best) {
  if constexpr (kRows < kLanes) {
    Lists<K> other;
    HWY_UNROLL(8)
    for (int i = 0; i < K; ++i) other.at[i] = swap_lanes<kRows>(best.at[i]);
    keep_best(best, other);
    merge_own_lanes<2 * kRows>(best);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
