// Pick: the best k of each row's exact keys.
//
// best.hpp ranks keys whose low bits have made way for a tag. 16-bit logits have no bits to lose
// there. Other keys can come out wrong only where two share all their remaining bits; such rows
// are found and ranked again on the whole keys.
#pragma once

#include "cpu/select/best.hpp"
#include "cpu/select/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Removes the first of the highest keys, and returns its position.
MOER_INLINE int take_highest(int32_t* keys, int size) {
  const Ints highest = hn::MaxOfLanes(kInts, highest_in_lanes(keys, size));
  for (int offset = 0;; offset += kLanes) {
    const Ints part = hn::Load(kInts, keys + offset);
    const intptr_t lane = hn::FindFirstTrue(kInts, hn::Eq(part, highest));
    if (lane < 0) continue;
    const auto taken = hn::Eq(hn::Iota(kInts, 0), hn::Set(kInts, static_cast<int32_t>(lane)));
    hn::Store(hn::IfThenElse(taken, hn::Set(kInts, kNoKey), part), kInts, keys + offset);
    return offset + static_cast<int>(lane);
  }
}

// Corrects positions that were ranked on shortened keys. Equal keys are in order already.
inline HWY_NOINLINE void rank_exactly(int32_t* keys, int size, int top_k, int32_t* positions) {
  for (int slot = 1; slot < top_k; ++slot) {
    for (int i = slot; i > 0 && keys[positions[i]] > keys[positions[i - 1]]; --i) {
      std::swap(positions[i], positions[i - 1]);
    }
  }
  const int32_t lowest_pick = keys[positions[top_k - 1]];
  if (keys[positions[0]] == lowest_pick) {  // as saturated scores do, all picks tie
    const auto above = hn::Gt(highest_in_lanes(keys, size), hn::Set(kInts, lowest_pick));
    if (hn::AllFalse(kInts, above)) return;
  }
  int picked_above = 0;
  for (int slot = 0; slot < top_k; ++slot)
    picked_above += keys[positions[slot]] > lowest_pick ? 1 : 0;
  if (count_above(keys, size, lowest_pick) == picked_above) return;
  for (int slot = 0; slot < top_k; ++slot) positions[slot] = take_highest(keys, size);
}

// Whether the tags displace no bit of any key. f32 logits are often widened from 16 bits.
MOER_INLINE bool tags_lose_nothing(const Tile& tile) {
  if (tile.plan.keyed_by != Keys::kLogits) return false;
  if (tile.dtype != MOER_F32) return true;
  const int32_t tag_bits = tile.plan.tag_bits;
  if ((tile.keys(0)[0] & tag_bits) != 0) return false;
  const int size = tile.plan.candidates;
  Ints seen = hn::Zero(kInts);
  for (int row = 0; row < tile.count; ++row) {
    const int32_t* keys = tile.keys(row);
    HWY_UNROLL(4)
    for (int i = 0; i < size; i += kLanes) seen = hn::Or(seen, hn::Load(kInts, keys + i));
  }
  return hn::AllTrue(kInts, hn::Eq(hn::And(seen, hn::Set(kInts, tag_bits)), hn::Zero(kInts)));
}

// The rows in which two of the first `size` tagged keys differ in their tags alone.
MOER_INLINE RowBits rows_with_close_keys(const Ints* best, int size, Ints tag_bits) {
  Ints close = hn::Zero(kInts);
  for (int slot = 1; slot < size; ++slot) {
    const auto same = hn::Eq(hn::Or(best[slot], tag_bits), hn::Or(best[slot - 1], tag_bits));
    close = hn::Or(close, hn::VecFromMask(kInts, same));
  }
  return bits_of(hn::MaskFromVec(close));
}

// The logit behind a tagged key, for 16-bit logits.
MOER_INLINE Floats logit_of(Ints tagged, Ints tag_bits) {
  // Cleaned infinities are the only 16-bit logits with low bits.
  constexpr int32_t kHighestBf16 = 0x7F7F0000;
  const Ints key = hn::AndNot(tag_bits, tagged);
  const Floats z = VectorLanes::above(value_of(key), hn::Set(kFloats, kit::kLowest));
  const auto infinite = hn::Gt(key, hn::Set(kInts, kHighestBf16));
  return hn::IfThenElse(hn::RebindMask(kFloats, infinite), hn::Set(kFloats, kit::kHighest), z);
}

// Takes the picks from `best`. more_above(rows, thresholds) gives those of the rows that have more
// than K candidates above their threshold.
template <int K, bool kSingleRow, class MoreAbove>
MOER_INLINE Values take_picks(const Tile& tile, const Ints* best, Picks<K>& picks,
                              const MoreAbove& more_above) {
  const int top_k = tile.batch.routing.top_k;
  const Ints tag_bits = hn::Set(kInts, tile.plan.tag_bits);
  const bool lossless = tags_lose_nothing(tile);
  const bool with_logits = lossless && tile.dtype != MOER_F32;
  const auto store = [&](int offset, Ints tagged) MOER_LAMBDA {
    const Ints slot =
        hn::And(hn::Add(hn::Iota(kInts, 0), hn::Set(kInts, offset % K)), hn::Set(kInts, K - 1));
    const Ints position =
        hn::IfThenElse(hn::Lt(slot, hn::Set(kInts, top_k)), position_of(tagged, tag_bits),
                       hn::Set(kInts, kit::kNoExpert));
    hn::Store(position, kInts, picks.ids + offset);
    if (with_logits) hn::Store(logit_of(tagged, tag_bits), kFloats, picks.values + offset);
  };
  kSingleRow || (K > kMaxRegisterList && tile.count == 1) ? single_row<K>(best, store)
                                                          : by_row<K>(best, tile.count, store);
  if (lossless) return with_logits ? Values::kCleanLogits : Values::kNone;

  // The runner-up shows whether the cut is close. Where the list ends before it, keys are counted.
  RowBits close = rows_with_close_keys(best, std::min(top_k + 1, K), tag_bits);
  if (const RowBits rest = tile.all_rows() & ~close; top_k == K && rest != 0) {
    close |= more_above(rest, below_tags(best[K - 1], tag_bits));
  }
  for (close &= tile.all_rows(); close != 0; close &= close - 1) {
    const int row = std::countr_zero(close);
    rank_exactly(tile.keys(row), tile.plan.candidates, top_k, picks.ids + row * K);
  }
  return Values::kNone;
}

// The lists of the kRows rows from `first` on, packed into one. Rows that the tile lacks repeat an
// earlier one.
template <int kRows, int K>
MOER_INLINE Lists<K> merged_lists(const Tile& tile, int first, Ints tag_bits) {
  if constexpr (kRows == 1) {
    Lists<K> best;
    best_in_lanes(tile.keys(first), tile.plan.candidates, tag_bits, best);
    return best;
  } else {
    constexpr int kHalf = kRows / 2;
    const Lists<K> lower = merged_lists<kHalf, K>(tile, first, tag_bits);
    // `pick` takes the least kRows that fits, so from row 0 the upper half is never empty.
    const bool has_upper = first == 0 || first + kHalf < tile.count;
    return merge_rows<kHalf>(
        lower, has_upper ? merged_lists<kHalf, K>(tile, first + kHalf, tag_bits) : lower);
  }
}

// For a tile of a few rows, which has no other work to hide a trip through memory behind.
template <int kRows, int K>
MOER_INLINE Values pick_in_registers(const Tile& tile, Picks<K>& picks) {
  const int size = tile.plan.candidates;
  const Ints tag_bits = hn::Set(kInts, tile.plan.tag_bits);
  Lists<K> best = merged_lists<kRows, K>(tile, 0, tag_bits);
  merge_own_lanes<kRows>(best);
  return take_picks<K, kRows == 1>(tile, best.at, picks, [&](RowBits, Ints thresholds) MOER_LAMBDA {
    const RowInts each(thresholds);
    RowBits more = 0;
    const int rows = kRows > 2 ? tile.count : kRows;  // a constant where it can be
    for (int row = 0; row < rows; ++row) {
      more |= RowBits{count_above(tile.keys(row), size, each.of[row]) > K} << row;
    }
    return more;
  });
}

// Shorter lists leave room for more rows.
constexpr int max_register_rows(int list_size) {
  constexpr int kRegisters = 16;
  if (list_size > kMaxRegisterList) return 0;
  return std::min(kRegisters / list_size, kLanes);
}

// Leaves each row's best candidate positions in picks.ids, best first.
template <int K, int kRows = 1>
MOER_INLINE Values pick(const Tile& tile, Picks<K>& picks) {
  if constexpr (kRows <= max_register_rows(K)) {
    // A full tile of several rows goes in rounds, whose lists start no deeper than needed.
    const bool fits = tile.count <= (kRows == 1 ? 1 : std::min(kRows, kLanes - 1));
    return fits ? pick_in_registers<kRows>(tile, picks) : pick<K, 2 * kRows>(tile, picks);
  } else {
    const Depths& depths = tile.plan.exact_depths;
    return take_picks<K, false>(
        tile, best_of_rows(tile, depths), picks, [&](RowBits rows, Ints thresholds) MOER_LAMBDA {
          return rows_with_more_above(tile, depths, rows, thresholds, hn::Set(kInts, K));
        });
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
