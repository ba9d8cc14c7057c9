// Weigh: from the picks' logits to their weights, for picked and replayed ids alike.
#pragma once

#include "cpu/select/fold.hpp"
#include "cpu/select/logits.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

MOER_INLINE float widen(float value) { return value; }
MOER_INLINE float widen(Bf16 value) { return kit::from_bf16(value.bits); }
MOER_INLINE float widen(F16 value) { return kit::from_f16(value.bits); }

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
  with_element(tile.dtype, [&](auto* type) HWY_ATTR {
    for (int row = 0; row < tile.count; ++row)
      fetch(static_cast<decltype(type)>(tile.logits[row]), row, picks);
  });
}

// Cleans, caps and scores each slot's logit. A softmax is left to the caller, since it spans slots.
inline HWY_NOINLINE void score_slots(const moer_routing& routing, float* values, int size) {
  transform(values, size, [](int, Floats z) HWY_ATTR { return Exact::clean(z); });
  if (routing.logit_softcap != 0) softcap(values, size, routing.logit_softcap);
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) return;
  transform(values, size,
            [&](int, Floats z) HWY_ATTR { return Exact::score(routing.scoring_func, z); });
}

template <int K>
MOER_INLINE void softmax_over_all(const Tile& tile, Picks<K>& picks, int size) {
  HWY_ALIGN float highest[kLanes * K];
  HWY_ALIGN float factor[kLanes * K];
  for (int row = 0; row * K < size; ++row) {
    const Softmax& softmax = tile.softmax[std::min(row, tile.count - 1)];
    std::fill_n(highest + row * K, K, softmax.highest);
    std::fill_n(factor + row * K, K, softmax.factor);
  }
  transform(picks.values, size, [&](int i, Floats z) HWY_ATTR {
    return hn::Mul(Exact::softmax_term(z, hn::Load(kFloats, highest + i)),
                   hn::Load(kFloats, factor + i));
  });
}

// Replaces each value by step(value, the fold of its row's filled slots). Others count as `empty`.
template <class Fold, int K, class Step>
MOER_INLINE void with_row_fold(Picks<K>& picks, int size, float empty, const Step& step) {
  constexpr int kVectors = std::max(K / kLanes, 1);
  for (int start = 0; start < size; start += kVectors * kLanes) {
    Floats values[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      const Ints id = hn::Load(kInts, picks.ids + start + i * kLanes);
      const Floats value = hn::Load(kFloats, picks.values + start + i * kLanes);
      const auto is_empty = hn::Lt(id, hn::Zero(kInts));
      values[i] = hn::IfThenElse(hn::RebindMask(kFloats, is_empty), hn::Set(kFloats, empty), value);
    }
    const Floats folded = fold<Fold, K>(values);
    for (int i = 0; i < kVectors; ++i) {
      hn::Store(step(values[i], folded), kFloats, picks.values + start + i * kLanes);
    }
  }
}

template <int K>
MOER_INLINE void weigh(const Tile& tile, Picks<K>& picks) {
  const moer_routing& routing = tile.batch.routing;
  const int size = kit::round_up(tile.count * K, kLanes);
  for (int slot = tile.count * K; slot < size; ++slot) {
    picks.ids[slot] = kit::kNoExpert;
    picks.values[slot] = 0;
  }
  // A lone row's scores are still in scratch, and it has no other work to hide an exp behind.
  if (tile.count == 1 && kit::keys_are_scores(routing) &&
      routing.scoring_func != MOER_SCORING_SOFTMAX && !tile.batch.ids_are_given()) {
    fetch(tile.at<const float>(tile.plan.scores), 0, picks);
  } else {
    fetch_logits(tile, picks);
    score_slots(routing, picks.values, size);
  }
  if (tile.plan.sums_all) {
    softmax_over_all(tile, picks, size);
  } else if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    with_row_fold<Highest>(picks, size, kit::kLowest, [](Floats z, Floats highest) HWY_ATTR {
      return Exact::softmax_term(z, highest);
    });
  }
  with_row_fold<Sum>(picks, size, 0.0F, [&](Floats score, Floats sum) HWY_ATTR {
    return Exact::weight(routing, score, sum);
  });
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
