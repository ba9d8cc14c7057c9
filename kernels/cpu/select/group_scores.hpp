// Scores each group of a row by the sum of its best K keys, for K of 1 or 2.
// Both methods read up to a vector past the last group, and write up to a vector past its score.
#pragma once

#include "cpu/select/network.hpp"
#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

template <int K>
MOER_INLINE void insert(Lists<K>& best, Ints key) {
  order(best.at[0], key);
  if constexpr (K == 2) best.at[1] = hn::Max(best.at[1], key);
}

template <int K>
MOER_INLINE Lists<K> list_of(Ints key) {
  Lists<K> best;
  best.at[K - 1] = hn::Set(kInts, kNoKey);
  best.at[0] = key;
  return best;
}

template <int K>
MOER_INLINE Ints sum_of(const Lists<K>& best) {
  if constexpr (K == 1) return best.at[0];
  return key_of(hn::Add(value_of(best.at[0]), value_of(best.at[K - 1])));
}

// The best keys of kCount groups from `first`, packed as merge_rows packs rows.
// Groups past the last repeat it.
template <int K, int kCount>
MOER_INLINE Lists<K> best_of_groups(const int32_t* keys, int first, int groups, int size) {
  if constexpr (kCount > 4) {
    return merge_rows<kCount / 2>(
        best_of_groups<K, kCount / 2>(keys, first, groups, size),
        best_of_groups<K, kCount / 2>(keys, first + kCount / 2, groups, size));
  } else {
    const ptrdiff_t last = (size - 1) / kLanes * kLanes;
    const auto in_last = hn::FirstN(kInts, size - last);
    const int32_t* starts[kCount];
    Lists<K> best[kCount];
    HWY_UNROLL(4)
    for (int i = 0; i < kCount; ++i) {
      starts[i] = keys + std::min(first + i, groups - 1) * size;
      best[i] = list_of<K>(
          hn::IfThenElse(in_last, hn::LoadU(kInts, starts[i] + last), hn::Set(kInts, kNoKey)));
    }
    for (ptrdiff_t offset = 0; offset < last; offset += kLanes) {
      HWY_UNROLL(4)
      for (int i = 0; i < kCount; ++i) insert(best[i], hn::LoadU(kInts, starts[i] + offset));
    }
    if constexpr (kCount == 1) {
      return best[0];
    } else {
      return merge_rows<2>(merge_rows<1>(best[0], best[1]), merge_rows<1>(best[2], best[3]));
    }
  }
}

template <int K>
MOER_INLINE void score_large_groups(const int32_t* keys, int groups, int size, int32_t* scores) {
  constexpr int kCount = std::min(kLanes, 8);
  for (int first = 0; first < groups; first += kCount) {
    Lists<K> best = best_of_groups<K, kCount>(keys, first, groups, size);
    merge_own_lanes<kCount>(best);
    hn::StoreU(sum_of(best), kInts, scores + first);
  }
}

// Scores the window of `size` keys that starts at each lane, and keeps those that are groups.
template <int K>
MOER_INLINE void score_small_groups(const int32_t* keys, int groups, int size, int32_t* scores) {
  const int count = kLanes / size;
  const Ints starts = hn::Mul(hn::Iota(kInts, 0), hn::Set(kInts, size));
  const auto lanes = hn::IndicesFromVec(kInts, hn::Min(starts, hn::Set(kInts, kLanes - 1)));
  for (int first = 0; first < groups; first += count, keys += count * size) {
    Lists<K> best = list_of<K>(hn::LoadU(kInts, keys));
    for (int i = 1; i < size; ++i) insert(best, hn::LoadU(kInts, keys + i));
    hn::StoreU(hn::TableLookupLanes(sum_of(best), lanes), kInts, scores + first);
  }
}

MOER_INLINE int32_t* group_keys(const Tile& tile, int row) {
  return tile.at<int32_t>(tile.plan.group_keys) + row * tile.plan.group_stride;
}

template <int K>
MOER_INLINE void score_groups(const Tile& tile) {
  const int groups = tile.batch.routing.num_expert_group;
  const int size = tile.plan.group_size;
  const int count = tile.count;
  if (size <= std::min(4, kLanes / 2)) {
    for (int row = 0; row < count; ++row) {
      score_small_groups<K>(tile.all_keys(row), groups, size, group_keys(tile, row));
    }
  } else {
    for (int row = 0; row < count; ++row) {
      score_large_groups<K>(tile.all_keys(row), groups, size, group_keys(tile, row));
    }
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
