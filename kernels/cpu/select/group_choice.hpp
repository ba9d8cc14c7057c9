// Chooses each row's best groups from their scores. The lower id wins among equal scores.
#pragma once

#include <bit>
#include <numeric>

#include "cpu/select/best.hpp"
#include "cpu/select/group_scores.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// For keys that are estimates, and so positive: a group whose score is not above
// floor(another's score) surely ranks after that other.
struct GroupMargin {
  float factor;
  float offset;

  [[nodiscard]] MOER_INLINE Ints floor(Ints score) const {
    const Floats lowered =
        hn::MulSub(hn::BitCast(kFloats, score), hn::Set(kFloats, factor), hn::Set(kFloats, offset));
    return hn::BitCast(kInts, lowered);
  }
};

MOER_INLINE int32_t* kept_groups(const Tile& tile, int row) {
  return tile.at<int32_t>(tile.plan.kept_groups) + row * tile.batch.routing.topk_group;
}

using GroupBits = uint64_t;
constexpr int kGroupBits = 64;

// A bit for each group such that at most `most` groups score above threshold(its score).
template <class Threshold>
MOER_INLINE GroupBits groups_with_few_above(const int32_t* scores, int groups, int most,
                                            const Threshold& threshold) {
  GroupBits bits = 0;
  for (int first = 0; first < groups; first += kLanes) {
    const Ints own = threshold(hn::Load(kInts, scores + first));
    Ints capacity = hn::Set(kInts, most + 1);
    HWY_UNROLL(4)
    for (int other = 0; other < groups; ++other) {
      const auto above = hn::Gt(hn::Set(kInts, scores[other]), own);
      capacity = hn::Add(capacity, hn::VecFromMask(kInts, above));
    }
    bits |= GroupBits{bits_of(hn::Gt(capacity, hn::Zero(kInts)))} << first;
  }
  return bits & (~GroupBits{0} >> (kGroupBits - groups));
}

// Adds the lowest of `tied` to `bits`, while `wanted` lasts.
MOER_INLINE GroupBits break_ties(GroupBits bits, GroupBits tied, int& wanted) {
  for (; tied != 0 && wanted > 0; tied &= tied - 1, --wanted) bits |= tied & (0 - tied);
  return bits;
}

MOER_INLINE int32_t* list_groups(GroupBits bits, int first, int32_t* chosen) {
  for (; bits != 0; bits &= bits - 1) *chosen++ = first + std::countr_zero(bits);
  return chosen;
}

// Lists the best `kept` of up to kGroupBits groups in rising order, by comparing all pairs.
// Returns false, and lists other groups, if `margin` leaves the choice open.
MOER_INLINE bool choose_by_pairs(const int32_t* scores, int groups, int kept,
                                 const GroupMargin* margin, int32_t* chosen) {
  GroupBits sure = groups_with_few_above(scores, groups, kept, [margin](Ints score) MOER_LAMBDA {
    return margin != nullptr ? margin->floor(score) : hn::Sub(score, hn::Set(kInts, 1));
  });
  if (int wanted = kept - std::popcount(sure); HWY_UNLIKELY(wanted != 0)) {
    if (margin != nullptr) {
      std::iota(chosen, chosen + kept, 0);
      return false;
    }
    const GroupBits with_ties = groups_with_few_above(scores, groups, kept - 1,
                                                      [](Ints score) MOER_LAMBDA { return score; });
    sure = break_ties(sure, with_ties & ~sure, wanted);
  }
  list_groups(sure, 0, chosen);
  return true;
}

// In each row, topk_group groups score above `low`, or more if some tie at `high`. `above_high`
// score above that.
struct Cuts {
  RowInts low;
  RowInts high;
  RowInts above_high;
};

// Also pads each row's scores to whole vectors.
MOER_INLINE Cuts widest_cuts(const Tile& tile) {
  const int groups = tile.batch.routing.num_expert_group;
  const RowInts zeros(hn::Zero(kInts));
  Cuts cuts{zeros, zeros, zeros};
  for (int row = 0; row < tile.count; ++row) {
    int32_t* scores = group_keys(tile, row);
    Ints lowest = hn::LoadU(kInts, scores + groups - kLanes);
    Ints highest = lowest;
    for (int first = 0; first < groups - kLanes; first += kLanes) {
      highest = hn::Max(highest, hn::Load(kInts, scores + first));
      lowest = hn::Min(lowest, hn::Load(kInts, scores + first));
    }
    cuts.low.of[row] = hn::GetLane(hn::MinOfLanes(kInts, lowest)) - 1;
    cuts.high.of[row] = hn::GetLane(hn::MaxOfLanes(kInts, highest));
    hn::StoreU(hn::Set(kInts, kNoKey), kInts, scores + groups);
  }
  return cuts;
}

// Bisects for all rows at once, so that their counts overlap.
MOER_INLINE Cuts find_cuts(const Tile& tile) {
  const int groups = tile.batch.routing.num_expert_group;
  const Ints kept = hn::Set(kInts, tile.batch.routing.topk_group);
  const Ints one = hn::Set(kInts, 1);
  const Cuts widest = widest_cuts(tile);
  Ints low = widest.low.all();
  Ints high = widest.high.all();
  Ints above_high = hn::Zero(kInts);
  // Halving the range of values is quicker for usual scores; halving that of keys ends for all.
  for (int by_value = 14;; --by_value) {
    const auto wide = hn::Lt(hn::Add(low, one), high);
    if (hn::AllFalse(kInts, wide)) return {RowInts(low), RowInts(high), RowInts(above_high)};
    const Floats mean = hn::Mul(hn::Add(value_of(low), value_of(high)), hn::Set(kFloats, 0.5F));
    const Ints guess =
        by_value > 0 ? key_of(mean) : hn::Add(hn::ShiftRight<1>(low), hn::ShiftRight<1>(high));
    const Ints middle = hn::Min(hn::Max(guess, hn::Add(low, one)), hn::Sub(high, one));
    RowInts counts(middle);
    for (RowBits rows = bits_of(wide); rows != 0; rows &= rows - 1) {
      const int row = std::countr_zero(rows);
      counts.of[row] = count_above(group_keys(tile, row), groups, counts.of[row]);
    }
    const auto enough = hn::AndNot(hn::Lt(counts.all(), kept), wide);
    const auto not_too_many = hn::AndNot(hn::Gt(counts.all(), kept), wide);
    low = hn::IfThenElse(enough, middle, low);
    high = hn::IfThenElse(not_too_many, middle, high);
    above_high = hn::IfThenElse(not_too_many, counts.all(), above_high);
  }
}

MOER_INLINE GroupBits groups_above(const int32_t* scores, int groups, int32_t threshold) {
  GroupBits bits = 0;
  for (int first = 0; first < std::min(groups, kGroupBits); first += kLanes) {
    const auto above = hn::Gt(hn::Load(kInts, scores + first), hn::Set(kInts, threshold));
    bits |= GroupBits{bits_of(above)} << first;
  }
  return bits;
}

MOER_INLINE Ints lowest_above(const int32_t* scores, int groups, int32_t threshold) {
  Ints lowest = hn::Set(kInts, std::numeric_limits<int32_t>::max());
  for (int first = 0; first < groups; first += kLanes) {
    const Ints part = hn::Load(kInts, scores + first);
    lowest = hn::Min(lowest, hn::IfThenElse(hn::Gt(part, hn::Set(kInts, threshold)), part, lowest));
  }
  return hn::MinOfLanes(kInts, lowest);
}

// As choose_by_pairs, for a tile's rows and for more groups than lanes.
inline HWY_NOINLINE RowBits choose_by_bisection(const Tile& tile, const GroupMargin* margin) {
  const int groups = tile.batch.routing.num_expert_group;
  const int kept = tile.batch.routing.topk_group;
  const Cuts cuts = find_cuts(tile);
  RowBits open = 0;
  for (int row = 0; row < tile.count; ++row) {
    const int32_t* scores = group_keys(tile, row);
    const int32_t low = cuts.low.of[row];
    if (margin != nullptr) {
      const int32_t floor = hn::GetLane(margin->floor(lowest_above(scores, groups, low)));
      open |= RowBits{count_above(scores, groups, floor) != kept} << row;
    }
    int32_t* chosen = kept_groups(tile, row);
    int wanted = kept - cuts.above_high.of[row];
    for (int first = 0; first < groups; first += kGroupBits) {
      GroupBits bits = groups_above(scores + first, groups - first, cuts.high.of[row]);
      if (wanted > 0) {
        bits = break_ties(bits, groups_above(scores + first, groups - first, low) & ~bits, wanted);
      }
      chosen = list_groups(bits, first, chosen);
    }
  }
  return open;
}

// Lists each row's groups in rising order, and returns the rows in which `margin` leaves them open.
MOER_INLINE RowBits choose_groups(const Tile& tile, const GroupMargin* margin) {
  const int groups = tile.batch.routing.num_expert_group;
  const int kept = tile.batch.routing.topk_group;
  // Bisection costs about as much as comparing this many vectors.
  constexpr int kMaxPairVectors = 128;
  static_assert(kMaxPairVectors * kLanes <= kGroupBits * kGroupBits);
  if (groups * groups > kMaxPairVectors * kLanes) return choose_by_bisection(tile, margin);
  RowBits open = 0;
  for (int row = 0, count = tile.count; row < count; ++row) {
    const bool sure =
        choose_by_pairs(group_keys(tile, row), groups, kept, margin, kept_groups(tile, row));
    open |= RowBits{!sure} << row;
  }
  return open;
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
