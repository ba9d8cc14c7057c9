// Scores and keys: from a row of logits to its keys.
#pragma once

#include "cpu/select/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Writes score(values) + bias as the row's keys, and the scores to tile.scores.
// The row holds at least a vector, and the last ones overlap.
template <class Element, class Score>
MOER_INLINE void add_bias(Tile& tile, int row, const Element* values, const Score& score) {
  const float* bias = bias_of(tile, row);
  float* kept = tile.scores(row);
  int32_t* keys = tile.all_keys(row);
  const ptrdiff_t last = std::max(tile.batch.routing.num_experts - kLanes, 0);
  for (ptrdiff_t start = 0; start < last + kLanes; start += kBundled * kLanes) {
    ptrdiff_t offsets[kBundled];
    Bundle z;
    HWY_UNROLL(4)
    for (int i = 0; i < kBundled; ++i) {
      offsets[i] = std::min(start + i * kLanes, last);
      z.part[i] = load_floats(values + offsets[i]);
    }
    const Bundle scores = score(z);
    HWY_UNROLL(4)
    for (int i = 0; i < kBundled; ++i) {
      hn::StoreU(scores.part[i], kFloats, kept + offsets[i]);
      const Floats key = hn::Add(scores.part[i], hn::LoadU(kFloats, bias + offsets[i]));
      hn::StoreU(key_of(key), kInts, keys + offsets[i]);
    }
  }
}

inline HWY_NOINLINE HWY_FLATTEN void score_keys(Tile& tile, int row) {
  const moer_routing& routing = tile.batch.routing;
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    const float* terms = sum_softmax(tile, row);
    const Bundle factor = BundleLanes::all(tile.softmax[row].factor);
    add_bias(tile, row, terms,
             [&](Bundle term) HWY_ATTR { return BundleLanes::mul(term, factor); });
  } else if (routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
    add_bias(tile, row, capped_logits(tile, row),
             [](Bundle z) HWY_ATTR { return BundleExact::sqrtsoftplus(z); });
  } else if (routing.scoring_func == MOER_SCORING_NONE) {
    add_bias(tile, row, capped_logits(tile, row),
             [](Bundle z) HWY_ATTR { return BundleExact::given_score(z); });
  } else {
    // The sigmoid cleans its own input, so it can mostly read the caller's row.
    const bool direct = routing.logit_softcap == 0 && routing.num_experts >= kLanes;
    const void* values = direct ? tile.logits[row] : capped_logits(tile, row);
    with_element(direct ? tile.dtype : MOER_F32, [&](auto* type) HWY_ATTR {
      add_bias(tile, row, static_cast<decltype(type)>(values),
               [](Bundle z) HWY_ATTR { return BundleExact::sigmoid(z); });
    });
  }
}

MOER_INLINE void logit_keys(const Tile& tile) {
  int32_t* keys = tile.all_keys(0);
  const ptrdiff_t stride = tile.all_keys(1) - keys;
  const int experts = tile.batch.routing.num_experts;
  with_element(tile.dtype, [&](auto* type) HWY_ATTR {
    for (int row = 0, count = tile.count; row < count; ++row) {
      int32_t* to = keys + row * stride;
      for_each_vector(static_cast<decltype(type)>(tile.logits[row]), experts,
                      [to](ptrdiff_t offset, Floats z)
                          HWY_ATTR { hn::StoreU(key_of(Exact::clean(z)), kInts, to + offset); });
    }
  });
}

inline HWY_NOINLINE void biased_logit_keys(Tile& tile, int row) {
  const float* bias = bias_of(tile, row);
  int32_t* keys = tile.all_keys(row);
  with_element(tile.dtype, [&](auto* type) HWY_ATTR {
    for_each_vector(static_cast<decltype(type)>(tile.logits[row]), tile.batch.routing.num_experts,
                    [&](ptrdiff_t offset, Floats z) HWY_ATTR {
                      const Floats key =
                          Exact::biased_logit(Exact::clean(z), load_floats(bias + offset));
                      hn::StoreU(key_of(key), kInts, keys + offset);
                    });
  });
}

// Writes each row's exact keys, and notes its softmax if weights will need it.
inline HWY_NOINLINE void make_keys(Tile& tile) {
  const moer_routing& routing = tile.batch.routing;
  if (tile.plan.keyed_by == Keys::kScores) {
    for (int row = 0; row < tile.count; ++row) score_keys(tile, row);
  } else {
    if (tile.plan.keyed_by == Keys::kLogits) {
      logit_keys(tile);
    } else {
      for (int row = 0; row < tile.count; ++row) biased_logit_keys(tile, row);
    }
    sum_softmax_for_weights(tile);
  }
  for (int row = 0; routing.num_experts < kLanes && row < tile.count; ++row) {
    hn::StoreU(hn::Set(kInts, kNoKey), kInts, tile.all_keys(row) + routing.num_experts);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
