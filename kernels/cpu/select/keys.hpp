// Scores and keys: from a row of logits to its keys.
#pragma once

#include "cpu/select/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Writes score(values_of(row)) + bias as each row's keys, and the scores to tile.scores.
// A row holds at least a vector, and the last ones overlap.
template <class Source, class Score>
MOER_INLINE void add_bias(Tile& tile, const Source& values_of, const Score& score) {
  const ptrdiff_t last = std::max(tile.batch.routing.num_experts - kLanes, 0);
  const bool one_bias = !tile.batch.bias_index;
  const float* bias = tile.at<float>(tile.plan.bias);
  float* kept = tile.scores(0);
  int32_t* keys = tile.all_keys(0);
  const ptrdiff_t kept_stride = tile.scores(1) - kept;
  const ptrdiff_t key_stride = tile.all_keys(1) - keys;
  for (int row = 0, count = tile.count; row < count;
       ++row, kept += kept_stride, keys += key_stride) {
    if (HWY_UNLIKELY(!one_bias)) bias = bias_of(tile, row);
    const auto* values = values_of(row);
    for (ptrdiff_t start = 0; start < last + kLanes; start += kBundled * kLanes) {
      ptrdiff_t offsets[kBundled];
      Bundle z;
      HWY_UNROLL(4)
      for (int i = 0; i < kBundled; ++i) {
        offsets[i] = std::min(start + i * kLanes, last);
        z.part[i] = load_floats(values + offsets[i]);
      }
      const Bundle scores = score(z, row);
      HWY_UNROLL(4)
      for (int i = 0; i < kBundled; ++i) {
        hn::StoreU(scores.part[i], kFloats, kept + offsets[i]);
        const Floats key = hn::Add(scores.part[i], hn::LoadU(kFloats, bias + offsets[i]));
        hn::StoreU(key_of(key), kInts, keys + offsets[i]);
      }
    }
  }
}

inline HWY_NOINLINE void score_keys(Tile& tile) {
  const moer_routing& routing = tile.batch.routing;
  const auto capped = [&](int row) MOER_LAMBDA { return capped_logits(tile, row); };
  const auto sigmoid = [](Bundle z, int) MOER_LAMBDA { return BundleExact::sigmoid(z); };
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    add_bias(
        tile, [&](int row) MOER_LAMBDA { return sum_softmax(tile, row); },
        [&](Bundle term, int row) MOER_LAMBDA {
          return BundleLanes::mul(term, BundleLanes::all(tile.softmax[row].factor));
        });
  } else if (routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
    add_bias(tile, capped, [](Bundle z, int) MOER_LAMBDA { return BundleExact::sqrtsoftplus(z); });
  } else if (routing.scoring_func == MOER_SCORING_NONE) {
    add_bias(tile, capped, [](Bundle z, int) MOER_LAMBDA { return BundleExact::given_score(z); });
  } else if (routing.logit_softcap != 0 || routing.num_experts < kLanes) {
    add_bias(tile, capped, sigmoid);
  } else {
    // The sigmoid cleans its own input, so it can read the caller's rows.
    with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
      add_bias(
          tile, [&](int row) { return static_cast<decltype(type)>(tile.logits[row]); }, sigmoid);
    });
  }
}

MOER_INLINE void logit_keys(const Tile& tile) {
  int32_t* keys = tile.all_keys(0);
  const ptrdiff_t stride = tile.all_keys(1) - keys;
  const int experts = tile.batch.routing.num_experts;
  with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
    for (int row = 0, count = tile.count; row < count; ++row) {
      int32_t* to = keys + row * stride;
      for_each_vector(static_cast<decltype(type)>(tile.logits[row]), experts,
                      [to](ptrdiff_t offset, Floats z)
                          MOER_LAMBDA { hn::StoreU(key_of(Exact::clean(z)), kInts, to + offset); });
    }
  });
}

inline HWY_NOINLINE void biased_logit_keys(Tile& tile, int row) {
  const float* bias = bias_of(tile, row);
  int32_t* keys = tile.all_keys(row);
  with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
    for_each_vector(static_cast<decltype(type)>(tile.logits[row]), tile.batch.routing.num_experts,
                    [&](ptrdiff_t offset, Floats z) MOER_LAMBDA {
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
    score_keys(tile);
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
