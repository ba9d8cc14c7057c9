// Weigh: from the picks' logits to their weights, for picked and replayed ids alike.
#pragma once

#include "cpu/select/mixer.hpp"
#include "cpu/select/ratios.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// An empty slot reads expert 0, and is masked later.
template <int K, class Element>
MOER_INLINE void fetch(const Element* logits, int row, Picks<K>& picks) {
  const int32_t* ids = picks.ids + row * K;
  float* values = picks.values + row * K;
  HWY_UNROLL(8)
  for (int slot = 0; slot < K; ++slot) values[slot] = widen(logits[std::max(ids[slot], 0)]);
}

template <int K>
MOER_INLINE void fetch_logits(const Tile& tile, Picks<K>& picks) {
  with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
    for (int row = 0; row < tile.count; ++row)
      fetch(static_cast<decltype(type)>(tile.logits[row]), row, picks);
  });
}

// Caps and scores each slot's clean logit. A softmax is left to the caller, since it spans slots.
inline HWY_NOINLINE void score_slots(const moer_routing& routing, float* values, int size) {
  if (routing.logit_softcap != 0) softcap(values, size, routing.logit_softcap);
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) return;
  transform(values, size,
            [&](int, Floats z) MOER_LAMBDA { return Exact::score(routing.scoring_func, z); });
}

// Takes picks.values from what `known` says to what score_slots leaves.
template <int K>
MOER_INLINE void find_scores(const Tile& tile, Picks<K>& picks, int size, Values known) {
  const moer_routing& routing = tile.batch.routing;
  const bool is_softmax = routing.scoring_func == MOER_SCORING_SOFTMAX;
  if (known == Values::kScores) return;
  if (known == Values::kNone) {
    hn::Store(hn::Zero(kFloats), kFloats, picks.values + size - kLanes);  // for lanes past the rows
    if (tile.keeps_scores() && tile.method == Method::kExact &&
        tile.plan.keyed_by == Keys::kScores && !is_softmax) {
      for (int row = 0; row < tile.count; ++row) fetch(tile.scores(row), row, picks);
      return;
    }
    fetch_logits(tile, picks);
    transform(picks.values, size, [](int, Floats z) MOER_LAMBDA { return Exact::clean(z); });
  }
  if (!is_softmax || routing.logit_softcap != 0) score_slots(routing, picks.values, size);
}

template <int K>
MOER_INLINE void softmax_over_all(const Tile& tile, Picks<K>& picks, int size) {
  auto* highest = tile.at<float>(tile.plan.slots);
  float* factor = highest + kLanes * K;
  for (int row = 0; row * K < size; ++row) {
    const Softmax softmax = tile.softmax[std::min(row, tile.count - 1)];
    std::fill_n(highest + row * K, K, softmax.highest);
    std::fill_n(factor + row * K, K, softmax.factor);
  }
  transform(picks.values, size, [&](int i, Floats z) MOER_LAMBDA {
    const Floats score = hn::Mul(Exact::softmax_term(z, hn::Load(kFloats, highest + i)),
                                 hn::Load(kFloats, factor + i));
    return Exact::weight(tile.batch.routing, score, score);  // which is not renormalized
  });
}

// A vector of the picks' values, with `empty` in the empty slots.
template <int K>
MOER_INLINE Floats values_or(const Picks<K>& picks, int offset, float empty) {
  const auto is_empty = hn::Lt(hn::Load(kInts, picks.ids + offset), hn::Zero(kInts));
  return hn::IfThenElse(hn::RebindMask(kFloats, is_empty), hn::Set(kFloats, empty),
                        hn::Load(kFloats, picks.values + offset));
}

// Replaces each value by step(value, the fold of its row's values).
template <auto Join, int K, class Step>
MOER_INLINE void transform_rows(Picks<K>& picks, int size, float empty, const Step& step) {
  constexpr int kVectors = std::max(K / kLanes, 1);
  for (int start = 0; start < size; start += kVectors * kLanes) {
    Floats values[kVectors];
    for (int i = 0; i < kVectors; ++i) values[i] = values_or(picks, start + i * kLanes, empty);
    const Floats folded = fold<Join, K>(values);
    for (int i = 0; i < kVectors; ++i) {
      hn::Store(step(values[i], folded), kFloats, picks.values + start + i * kLanes);
    }
  }
}

// From capped logits to the terms of a softmax over the picks. A pass of its own keeps each chain
// of dependent operations short enough for the CPU to overlap the rows.
template <int K>
MOER_INLINE void softmax_terms(Picks<K>& picks, int size) {
  transform_rows<higher>(picks, size, kit::kLowest, [](Floats z, Floats highest) MOER_LAMBDA {
    return Exact::softmax_term(z, highest);
  });
}

// From scores to weights.
template <int K>
MOER_INLINE void normalize(const moer_routing& routing, Picks<K>& picks, int size) {
  transform_rows<VectorLanes::add>(picks, size, 0.0F, [&](Floats score, Floats sum) MOER_LAMBDA {
    return Exact::weight(routing, score, sum);
  });
}

template <int K>
MOER_INLINE void weigh(const Tile& tile, Picks<K>& picks, Values known) {
  const moer_routing& routing = tile.batch.routing;
  const int size = kit::round_up(tile.count * K, kLanes);
  const Weights weights = tile.plan.weighed_by;
  if (weights == Weights::kRatios) return weigh_ratios(tile, K, picks.ids, picks.values);
  if (weights == Weights::kSparseMixer) return weigh_mixer(tile, picks.ids, picks.values);
  find_scores(tile, picks, size, known);
  if (weights == Weights::kSoftmaxOfAll) return softmax_over_all(tile, picks, size);
  if (weights == Weights::kSoftmaxOfPicks) softmax_terms(picks, size);
  normalize(routing, picks, size);
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
