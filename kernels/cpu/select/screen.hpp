// The screen: picks by score + bias, with exact scores for a shortlist alone.
//
// Every expert gets an estimated key, and the best top_k + 1 estimates form the shortlist. Those
// are ranked on their exact keys. An expert whose key is as high as the last pick's has an estimate
// above a threshold that the error bound gives. If all such experts are on the shortlist, the picks
// are proven. Any other row is left open, for the exact method.
//
// An estimate stands for kScale * (key - lowest bias) + kLowestEstimate. That is positive, so its
// bits order as integers, and small whatever offset the bias has, so the tags displace little.
#pragma once

#include "cpu/select/cheap_score.hpp"
#include "cpu/select/fold.hpp"
#include "cpu/select/groups.hpp"
#include "cpu/select/logits.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// One vector per slot, whose lanes are rows.
struct Shortlist {
  MOER_INLINE explicit Shortlist(const Tile& tile)
      : ids(tile.at<Ints>(tile.plan.slots)),
        scores(ids + tile.plan.list_size + 1),
        keys(scores + tile.plan.list_size + 1) {}

  Ints* ids;
  Ints* scores;  // the bits of the logits, then of their scores
  Ints* keys;    // the bits of the biases, then the keys
};

class Screen {
 public:
  // Readies the screen for the bias in scratch. Returns false if estimates would be too coarse.
  MOER_INLINE bool prepare(const Tile& tile) {
    return is_sigmoid(tile) ? prepare_for<CheapSigmoid>(tile)
                            : prepare_for<CheapSqrtSoftplus>(tile);
  }

  // Fills the tile's Shortlist, best first, and returns the rows that are left open.
  HWY_NOINLINE RowBits pick(const Tile& tile) const {
    if (bias_is_flat_ && first_row_is_flat(tile)) return tile.all_rows();
    estimate_keys(tile, tile.count, tile.batch.routing.num_experts);
    const GroupMargin margin{1 - 2 * relative_error_, 4 * absolute_error_};
    const RowBits open = tile.plan.drops_groups ? keep_groups(tile, &margin) : 0;
    const Ints* best = best_of_rows(tile, tile.plan.screen_depths);
    const Shortlist shortlist(tile);
    fetch(tile, best, shortlist);
    is_sigmoid(tile) ? score<CheapSigmoid>(tile, shortlist)
                     : score<CheapSqrtSoftplus>(tile, shortlist);
    rank(tile, shortlist);
    return open | unproven_rows(tile, best, value_of(shortlist.keys[tile.batch.routing.top_k - 1]));
  }

 private:
  static constexpr float kLowestEstimate = 0x1p-4F;

  static MOER_INLINE bool is_sigmoid(const Tile& tile) {
    return tile.batch.routing.scoring_func == MOER_SCORING_SIGMOID;
  }

  template <class Cheap>
  HWY_NOINLINE bool prepare_for(const Tile& tile) {
    const int experts = tile.batch.routing.num_experts;
    const auto* bias = tile.at<float>(tile.plan.bias);
    Floats lows = load_floats(bias);
    Floats highs = lows;
    for_each_vector(bias, experts, [&](ptrdiff_t, Floats part) MOER_LAMBDA {
      lows = hn::Min(lows, part);
      highs = hn::Max(highs, part);
    });
    lowest_bias_ = hn::GetLane(hn::MinOfLanes(kFloats, lows));
    const float highest_bias = hn::GetLane(hn::MaxOfLanes(kFloats, highs));
    const float magnitude = std::max(-lowest_bias_, highest_bias);
    const float span = highest_bias - lowest_bias_;
    // Beyond these, the rounding of keys and the tags would hide the gaps between the picks.
    if (magnitude > 1024 || span > 32) return false;

    // Each of the few roundings here moves a value by 2^-24 of itself, and so does the rounding of
    // the exact key, or of a group's sum, which are as large as the bias.
    constexpr float kRoundings = 0x1p-20F;
    scale_ = Cheap::kScale;
    relative_error_ = Cheap::kRelativeError + kRoundings;
    absolute_error_ = Cheap::kAbsoluteError + kRoundings + Cheap::kScale * 0x1p-22F * magnitude;
    bias_is_flat_ = span < 128 * absolute_error_;

    auto* addends = tile.at<float>(tile.plan.screen_bias);
    for_each_vector(bias, experts, [&](ptrdiff_t offset, Floats part) MOER_LAMBDA {
      const Floats addend = hn::Sub(on_scale(part), hn::Set(kFloats, Cheap::kShift));
      hn::StoreU(addend, kFloats, addends + offset);
    });
    return true;
  }

  // What an estimate of `key` stands for.
  [[nodiscard]] MOER_INLINE Floats on_scale(Floats key) const {
    return mul_add(hn::Sub(key, hn::Set(kFloats, lowest_bias_)), hn::Set(kFloats, scale_),
                   hn::Set(kFloats, kLowestEstimate));
  }

  // The bits of a value that estimates of `scaled_key` and higher keys are above.
  [[nodiscard]] MOER_INLINE Ints floor(Floats scaled_key) const {
    return hn::BitCast(kInts, mul_add(scaled_key, hn::Set(kFloats, 1 - relative_error_),
                                      hn::Set(kFloats, -absolute_error_)));
  }

  // Takes kBundled rows at a time, and those past the last repeat it. The last vectors overlap.
  template <class Cheap, class Element>
  static HWY_NOINLINE void estimate_keys(const Tile& tile, int count, int experts) {
    const auto* addends = tile.at<float>(tile.plan.screen_bias);
    const ptrdiff_t last = experts - kLanes;
    const ptrdiff_t next_bundle = kBundled * tile.row_bytes;
    for (int first = 0; first < count; first += kBundled) {
      const Element* logits[kBundled];
      int32_t* keys[kBundled];
      HWY_UNROLL(4)
      for (int i = 0; i < kBundled; ++i) {
        logits[i] = static_cast<const Element*>(tile.logits[std::min(first + i, count - 1)]);
        keys[i] = tile.all_keys(first + i);
      }
      for (ptrdiff_t start = 0; start < last + kLanes; start += kLanes) {
        const ptrdiff_t offset = std::min(start, last);
        Bundle z;
        HWY_UNROLL(4)
        for (int i = 0; i < kBundled; ++i) z.part[i] = load_floats(logits[i] + offset);
        HWY_UNROLL(4)
        for (const Element* row : logits) prefetch(row + offset, next_bundle);
        const Bundle estimates = Cheap::plus(z, BundleLanes::all(load_floats(addends + offset)));
        HWY_UNROLL(4)
        for (int i = 0; i < kBundled; ++i) {
          hn::StoreU(hn::BitCast(kInts, estimates.part[i]), kInts, keys[i] + offset);
        }
      }
    }
  }

  static MOER_INLINE void estimate_keys(const Tile& tile, int count, int experts) {
    with_element(tile.dtype, [&]<class Element>(const Element*) MOER_LAMBDA {
      is_sigmoid(tile) ? estimate_keys<CheapSigmoid, Element>(tile, count, experts)
                       : estimate_keys<CheapSqrtSoftplus, Element>(tile, count, experts);
    });
  }

  // Without a bias to part them, saturated or tiny scores all look alike. A sample shows it.
  [[nodiscard]] HWY_NOINLINE bool first_row_is_flat(const Tile& tile) const {
    constexpr int kSample = 2 * kLanes;
    estimate_keys(tile, 1, kSample);
    const int32_t* keys = tile.all_keys(0);
    const Ints highest = hn::MaxOfLanes(kInts, highest_in_lanes(keys, kSample));
    return count_above(keys, kSample, hn::GetLane(floor(hn::BitCast(kFloats, highest)))) > 2;
  }

  template <bool kGrouped, class Element>
  static MOER_INLINE void fetch(const Tile& tile, const Shortlist& shortlist) {
    const auto* bias = tile.at<float>(tile.plan.bias);
    const uint64_t inverse = tile.plan.group_size_inverse;
    const int end = tile.plan.shortlist * kLanes;
    for (int row = 0, count = tile.count; row < count; ++row) {
      const auto* logits = static_cast<const Element*>(tile.logits[row]);
      const int32_t* shifts = kept_groups(tile, row);
      auto* ids = reinterpret_cast<int32_t*>(shortlist.ids) + row;
      auto* z = reinterpret_cast<float*>(shortlist.scores) + row;
      auto* biases = reinterpret_cast<float*>(shortlist.keys) + row;
      for (int at = 0; at < end; at += kLanes) {
        if constexpr (kGrouped) ids[at] = id_at(ids[at], shifts, inverse);
        const int32_t id = ids[at];
        z[at] = widen(logits[id]);
        biases[at] = bias[id];
      }
    }
  }

  // Reads the shortlisted experts' ids, logits and biases.
  static MOER_INLINE void fetch(const Tile& tile, const Ints* best, const Shortlist& shortlist) {
    const Ints tag_bits = hn::Set(kInts, tile.plan.tag_bits);
    for (int slot = 0, size = tile.plan.shortlist; slot < size; ++slot) {
      shortlist.ids[slot] = position_of(best[slot], tag_bits);
      shortlist.scores[slot] = shortlist.keys[slot] = hn::Zero(kInts);
    }
    with_element(tile.dtype, [&]<class Element>(const Element*) MOER_LAMBDA {
      tile.plan.drops_groups ? fetch<true, Element>(tile, shortlist)
                             : fetch<false, Element>(tile, shortlist);
    });
  }

  template <class Cheap>
  static MOER_INLINE void score(const Tile& tile, const Shortlist& shortlist) {
    for (int slot = 0, size = tile.plan.shortlist; slot < size; ++slot) {
      const Floats score = Cheap::exact(hn::BitCast(kFloats, shortlist.scores[slot]));
      shortlist.scores[slot] = hn::BitCast(kInts, score);
      shortlist.keys[slot] = key_of(hn::Add(score, hn::BitCast(kFloats, shortlist.keys[slot])));
    }
  }

  // An insertion sort of all rows at once. The estimates have left few slots out of order.
  static MOER_INLINE void rank(const Tile& tile, const Shortlist& shortlist) {
    const auto is_row = hn::FirstN(kInts, tile.count);
    const auto [ids, scores, keys] = shortlist;
    for (int slot = 1, size = tile.plan.shortlist; slot < size; ++slot) {
      for (int i = slot; i > 0; --i) {
        const auto wins_tie = hn::And(hn::Eq(keys[i], keys[i - 1]), hn::Lt(ids[i], ids[i - 1]));
        const auto rises = hn::And(is_row, hn::Or(hn::Gt(keys[i], keys[i - 1]), wins_tie));
        if (hn::AllFalse(kInts, rises)) break;
        for (Ints* values : {ids, scores, keys}) {
          const Ints before = values[i - 1];
          values[i - 1] = hn::IfThenElse(rises, values[i], before);
          values[i] = hn::IfThenElse(rises, before, values[i]);
        }
      }
    }
  }

  // The rows in which an expert off the shortlist may have a key as high as `last_pick`.
  MOER_INLINE RowBits unproven_rows(const Tile& tile, const Ints* best, Floats last_pick) const {
    const Plan& plan = tile.plan;
    const Ints threshold = below_tags(floor(on_scale(last_pick)), hn::Set(kInts, plan.tag_bits));
    Ints count = hn::Zero(kInts);
    for (int slot = 0; slot < plan.shortlist; ++slot) {
      count = hn::Sub(count, hn::VecFromMask(kInts, hn::Gt(best[slot], threshold)));
    }
    return rows_with_more_above(tile, plan.screen_depths, tile.all_rows(), threshold, count);
  }

  float lowest_bias_;
  float scale_;
  float relative_error_;  // an estimate is within relative_error_ * value + absolute_error_
  float absolute_error_;  // of the value that it stands for
  bool bias_is_flat_;
};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
