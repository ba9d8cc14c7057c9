// Narrows each row of a tile down to its best few keys. tile.hpp draws the layouts.
//
// A key's low bits make way for a tag, its position counted backwards, so that one integer
// comparison orders by key and then by lower id. Each lane first keeps its own best keys. Each
// round then halves a row's lanes and packs twice the rows into a vector, so rows share the work.
#pragma once

#include <bit>

#include "cpu/select/network.hpp"
#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// The next K vectors of keys, tagged with `tag` counting down, and sorted.
template <int K>
MOER_INLINE void load_sorted(const int32_t* keys, Ints tag_bits, Ints& tag, Lists<K>& lists) {
  HWY_UNROLL(16)
  for (int i = 0; i < K; ++i) {
    lists.at[i] = hn::Xor(hn::Or(hn::Load(kInts, keys + i * kLanes), tag_bits), tag);
    tag = hn::Add(tag, hn::Set(kInts, kLanes));
  }
  sort<K>(lists.at);
}

template <int K>
MOER_INLINE void best_in_lanes(const int32_t* keys, int size, Ints tag_bits, Lists<K>& best) {
  Ints tag = hn::Iota(kInts, 0);
  load_sorted(keys, tag_bits, tag, best);
  const auto add = [&](int offset) MOER_LAMBDA {
    Lists<K> next;
    load_sorted(keys + offset, tag_bits, tag, next);
    keep_best(best, next);
  };
  if constexpr (K == 1) {
    HWY_UNROLL(4)
    for (int offset = kLanes; offset < size; offset += kLanes) add(offset);
  } else {
    for (int offset = K * kLanes; offset < size; offset += K * kLanes) add(offset);
  }
}

MOER_INLINE Ints position_of(Ints tagged, Ints tag_bits) { return hn::AndNot(tagged, tag_bits); }

template <int kDepth>
HWY_NOINLINE void fill_lane_lists(const Tile& tile) {
  const Ints tag_bits = hn::Set(kInts, tile.plan.tag_bits);
  const int size = tile.plan.candidates;
  const int stride = tile.plan.key_stride;
  const int32_t* keys = tile.keys(0);
  auto* lists = tile.at<Lists<kDepth>>(tile.plan.lane_lists);
  for (const auto* end = lists + tile.count; lists != end; ++lists, keys += stride) {
    if constexpr (kDepth > kMaxUnrolled) {
      best_in_lanes(keys, size, tag_bits, *lists);
    } else {
      Lists<kDepth> best;  // a local stays in registers
      best_in_lanes(keys, size, tag_bits, best);
      HWY_UNROLL(16)
      for (int i = 0; i < kDepth; ++i) lists->at[i] = best.at[i];
    }
  }
}

// Pairs up `count` lists of kRows rows each. `to` may be `from`.
template <int kRows, int kDepth, bool kDeepens>
HWY_NOINLINE void merge_round(const Ints* from, int count, Ints* to) {
  constexpr int kKept = kDeepens ? 2 * kDepth : kDepth;
  constexpr bool kInRegisters = kDepth < kMaxUnrolled;
  for (int left = 0; left < count; left += 2) {
    const Ints* a = from + left * kDepth;
    const Ints* b = left + 1 < count ? a + kDepth : a;
    Lists<kInRegisters ? 2 * kDepth : 1> registers;
    Ints* both = kInRegisters ? registers.at : to + left * kDepth;
    HWY_UNROLL(8)
    for (int i = 0; i < kDepth; ++i) pair_rows<kRows>(a[i], b[i], both[i], both[kDepth + i]);
    Ints* merged = to + left / 2 * kKept;
    Ints* result = kInRegisters ? both : merged;
    if constexpr (kDeepens) {
      kInRegisters ? merge_halves<kKept>(result) : call<merge_halves<kKept>>(result);
    } else {
      HWY_UNROLL(8)
      for (int i = 0; i < kDepth; ++i) result[i] = hn::Max(both[i], both[2 * kDepth - 1 - i]);
      kInRegisters ? sort_bitonic<kKept>(result) : call<sort_bitonic<kKept>>(result);
    }
    if constexpr (kInRegisters) {
      HWY_UNROLL(16)
      for (int i = 0; i < kKept; ++i) merged[i] = result[i];
    }
  }
}

template <class Kernels, size_t... kLog2>
constexpr auto by_log2(Kernels kernels, std::index_sequence<kLog2...> /*log2s*/) {
  return std::array{kernels.template operator()<1 << kLog2>()...};
}

// What `kernels` gives for `size`, a power of two, as its template argument.
template <class Kernels>
MOER_INLINE auto for_size(int size, Kernels /*kernels*/) {
  static constexpr auto kTable =
      by_log2(Kernels(), std::make_index_sequence<std::bit_width(unsigned{MOER_MAX_TOP_K})>());
  return kTable[std::countr_zero(static_cast<unsigned>(size))];
}

template <int kRows>
MOER_INLINE const Ints* merge_rounds(const Ints* from, int count, const int* depths, Ints* to) {
  if constexpr (kRows < kLanes) {
    const auto keeping = []<int K> { return &merge_round<kRows, K, false>; };
    const auto deepening = []<int K> { return &merge_round<kRows, K, (K < MOER_MAX_TOP_K)>; };
    const auto merge =
        depths[1] > depths[0] ? for_size(depths[0], deepening) : for_size(depths[0], keeping);
    merge(from, count, to);
    return merge_rounds<2 * kRows>(to, (count + 1) / 2, depths + 1, to);
  }
  return from;
}

// The tagged keys that survive `depths`, best first, with row r's in lane r.
inline HWY_NOINLINE const Ints* best_of_rows(const Tile& tile, const Depths& depths) {
  for_size(depths[0], []<int K> { return &fill_lane_lists<K>; })(tile);
  return merge_rounds<1>(tile.at<Ints>(tile.plan.lane_lists), tile.count, depths.data(),
                         tile.at<Ints>(tile.plan.row_lists));
}

// Reads whole vectors.
MOER_INLINE Ints highest_in_lanes(const int32_t* keys, int size) {
  Ints highest = hn::Set(kInts, kNoKey);
  HWY_UNROLL(4)
  for (int offset = 0; offset < size; offset += kLanes) {
    highest = hn::Max(highest, hn::Load(kInts, keys + offset));
  }
  return highest;
}

// How many of `size` keys are above `threshold`. Reads whole vectors.
MOER_INLINE int count_above(const int32_t* keys, int size, int32_t threshold) {
  const auto above = [&](int offset) MOER_LAMBDA {
    return hn::Gt(hn::Load(kInts, keys + offset), hn::Set(kInts, threshold));
  };
#if HWY_TARGET == HWY_AVX3  // A comparison gives bits here, and a vector elsewhere.
  size_t count = 0;
  HWY_UNROLL(4)
  for (int offset = 0; offset < size; offset += kLanes)
    count += hn::CountTrue(kInts, above(offset));
  return static_cast<int>(count);
#else
  Ints counts = hn::Zero(kInts);
  HWY_UNROLL(4)
  for (int offset = 0; offset < size; offset += kLanes) {
    counts = hn::Sub(counts, hn::VecFromMask(kInts, above(offset)));
  }
  return hn::GetLane(hn::SumOfLanes(kInts, counts));
#endif
}

template <int kDepth>
HWY_NOINLINE RowBits count_rows_with_more_above(const Tile& tile, RowBits rows,
                                                const RowInts& thresholds, const RowInts& known) {
  const auto* lists = tile.at<Lists<kDepth>>(tile.plan.lane_lists);
  const bool lists_hold_all = kDepth * kLanes >= tile.plan.candidates;
  RowBits more = 0;
  // The threshold is below the best key, so a list of one always overflows.
  RowBits overflowed = kDepth == 1 && !lists_hold_all ? std::exchange(rows, 0) : 0;
  for (; rows != 0; rows &= rows - 1) {
    const int row = std::countr_zero(rows);
    const Ints threshold = hn::Set(kInts, thresholds.of[row]);
    size_t count = 0;
    size_t in_last = 0;
    HWY_UNROLL(8)
    for (const Ints keys : lists[row].at) {
      in_last = hn::CountTrue(kInts, hn::Gt(keys, threshold));
      count += in_last;
    }
    more |= RowBits{static_cast<int>(count) > known.of[row]} << row;
    overflowed |= RowBits{in_last != 0} << row;
  }
  // A lane whose whole list is above the threshold may have dropped more such keys.
  for (rows = lists_hold_all ? 0 : overflowed; rows != 0; rows &= rows - 1) {
    const int row = std::countr_zero(rows);
    const int count = count_above(tile.keys(row), tile.plan.candidates, thresholds.of[row]);
    more |= RowBits{count > known.of[row]} << row;
  }
  return more;
}

// Of `rows`, those with more than `known` candidates above their threshold, after best_of_rows.
// The thresholds come from below_tags.
MOER_INLINE RowBits rows_with_more_above(const Tile& tile, const Depths& depths, RowBits rows,
                                         Ints thresholds, Ints known) {
  const auto count = for_size(depths[0], []<int K> { return &count_rows_with_more_above<K>; });
  return count(tile, rows, RowInts(thresholds), RowInts(known));
}

// A threshold that `key` is above with any tag or none.
MOER_INLINE Ints below_tags(Ints key, Ints tag_bits) {
  return hn::Sub(hn::AndNot(tag_bits, key), hn::Set(kInts, 1));
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
