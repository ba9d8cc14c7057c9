// Pick: the best k keys of each row.
//
// A key's low bits make way for its position, so that one integer comparison orders by key and
// then by lower id. 16-bit logits have no bits to lose there. Other keys can come out wrong only
// where two share all their remaining bits; such rows are found and ranked again on the whole keys.
#pragma once

#include <bit>

#include "cpu/select/network.hpp"
#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

MOER_INLINE int count_above(const int32_t* keys, int size, int32_t threshold) {
  Ints count = hn::Zero(kInts);
  HWY_UNROLL(4)
  for (int offset = 0; offset < size; offset += kLanes) {
    const auto above = hn::Gt(hn::Load(kInts, keys + offset), hn::Set(kInts, threshold));
    count = hn::Sub(count, hn::VecFromMask(kInts, above));
  }
  return hn::GetLane(hn::SumOfLanes(kInts, count));
}

// Removes the first of the highest keys, and returns its position.
MOER_INLINE int take_highest(int32_t* keys, int size) {
  Ints highest = hn::Set(kInts, kNoKey);
  for (int offset = 0; offset < size; offset += kLanes) {
    highest = hn::Max(highest, hn::Load(kInts, keys + offset));
  }
  highest = hn::MaxOfLanes(kInts, highest);
  for (int offset = 0;; offset += kLanes) {
    const Ints part = hn::Load(kInts, keys + offset);
    const intptr_t found = hn::FindFirstTrue(kInts, hn::Eq(part, highest));
    if (found < 0) continue;
    const auto taken = hn::Eq(hn::Iota(kInts, 0), hn::Set(kInts, static_cast<int32_t>(found)));
    hn::Store(hn::IfThenElse(taken, hn::Set(kInts, kNoKey), part), kInts, keys + offset);
    return offset + static_cast<int>(found);
  }
}

// Corrects positions that were ranked on shortened keys. Equal keys are in order already.
inline HWY_NOINLINE void rank_exactly(int32_t* keys, int size, int top_k, int32_t* positions) {
  for (int slot = 1; slot < top_k; ++slot) {
    for (int i = slot; i > 0 && keys[positions[i]] > keys[positions[i - 1]]; --i) {
      std::swap(positions[i], positions[i - 1]);
    }
  }
  const int32_t last = keys[positions[top_k - 1]];
  int picked_above = 0;
  for (int slot = 0; slot < top_k; ++slot) picked_above += keys[positions[slot]] > last ? 1 : 0;
  if (count_above(keys, size, last) == picked_above) return;
  for (int slot = 0; slot < top_k; ++slot) positions[slot] = take_highest(keys, size);
}

// The next K vectors of keys, tagged with `tag` counting down, and sorted.
template <int K>
MOER_INLINE void load_sorted(const int32_t* keys, Ints tag_bits, Ints& tag, Lists<K>& lists) {
  HWY_UNROLL(16)
  for (int i = 0; i < K; ++i) {
    lists.at[i] = hn::Or(hn::AndNot(tag_bits, hn::Load(kInts, keys + i * kLanes)), tag);
    tag = hn::Sub(tag, hn::Set(kInts, kLanes));
  }
  sort<K>(lists.at);
}

template <int K>
MOER_INLINE void best_in_lanes(const int32_t* keys, int padded, Ints tag_bits, Lists<K>& result) {
  Ints tag = hn::Sub(tag_bits, hn::Iota(kInts, 0));
  Lists<K> best;
  load_sorted(keys, tag_bits, tag, best);
  for (int offset = K * kLanes; offset < padded; offset += K * kLanes) {
    Lists<K> next;
    load_sorted(keys + offset, tag_bits, tag, next);
    keep_best(best, next);
  }
  HWY_UNROLL(16)
  for (int i = 0; i < K; ++i) result.at[i] = best.at[i];
}

// Ranks again the rows in which a pick shares its shortened key with another candidate.
template <int K>
MOER_INLINE void rank_close_rows(const Tile& tile, const Lists<K>& best, Ints tag_bits,
                                 Picks<K>& picks) {
  const int top_k = tile.batch.routing.top_k;
  const int size = tile.plan.candidates;
  // The runner-up shows whether the cut is close. Where the list ends before it, keys are counted.
  Ints close = hn::Zero(kInts);
  for (int slot = 1; slot < std::min(top_k + 1, K); ++slot) {
    const auto same = hn::Eq(hn::Or(best.at[slot], tag_bits), hn::Or(best.at[slot - 1], tag_bits));
    close = hn::Or(close, hn::VecFromMask(kInts, same));
  }
  HWY_ALIGN int32_t is_close[kLanes];
  HWY_ALIGN int32_t below_cut[kLanes];
  hn::Store(close, kInts, is_close);
  hn::Store(hn::Sub(hn::AndNot(tag_bits, best.at[K - 1]), hn::Set(kInts, 1)), kInts, below_cut);
  for (int row = 0; row < tile.count; ++row) {
    int32_t* keys = tile.keys(row);
    if (is_close[row] != 0 || (top_k == K && count_above(keys, size, below_cut[row]) != K)) {
      rank_exactly(keys, size, top_k, picks.ids + row * K);
    }
  }
}

// Leaves each row's best candidate positions in picks.ids, best first.
template <int K>
MOER_INLINE void pick(const Tile& tile, Picks<K>& picks) {
  const int padded = tile.plan.padded;
  const int top_k = tile.batch.routing.top_k;
  const int count = tile.count;
  const Ints tag_bits =
      hn::Set(kInts, static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(padded)) - 1));

  Lists<K> best[kLanes];
  for (int row = 0; row < count; ++row) best_in_lanes(tile.keys(row), padded, tag_bits, best[row]);
  if constexpr (K < kMaxUnrolled) {
    count == 1 ? merge_own_lanes(best[0]) : merge_lanes(best, count);
  } else {
    merge_lanes(best, count);
  }

  HWY_ALIGN int32_t positions[K][kLanes];
  HWY_UNROLL(8)
  for (int slot = 0; slot < K; ++slot) {
    const Ints position = hn::AndNot(best[0].at[slot], tag_bits);
    hn::Store(slot < top_k ? position : hn::Set(kInts, kit::kNoExpert), kInts, positions[slot]);
  }
  for (int row = 0; row < count; ++row) {
    HWY_UNROLL(8)
    for (int slot = 0; slot < K; ++slot) picks.ids[row * K + slot] = positions[slot][row];
  }
  if (tile.dtype == MOER_F32 || kit::keys_are_scores(tile.batch.routing)) {
    rank_close_rows(tile, best[0], tag_bits, picks);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
