// Scores and keys: from a row of logits to its keys.
#pragma once

#include "cpu/select/bundle.hpp"
#include "cpu/select/fold.hpp"
#include "cpu/select/logits.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Notes the row's softmax in the tile, and returns its terms.
inline HWY_NOINLINE const float* sum_softmax(Tile& tile, int row) {
  constexpr int kVectors = kit::kPartialSums / kLanes;
  constexpr int kStep = std::max(kVectors, kBundled) * kLanes;
  static_assert(kStep <= kRowSlack);
  const int experts = tile.batch.routing.num_experts;
  float* values = capped_logits(tile, row);
  // Cleaned logits are finite, so the terms of these are 0.
  const Floats absent = hn::Set(kFloats, -std::numeric_limits<float>::infinity());
  const int size = kit::round_up(experts, kStep);
  for (int i = experts; i < size; i += kLanes) hn::StoreU(absent, kFloats, values + i);

  Floats partial[kVectors];
  HWY_UNROLL(8)
  for (Floats& highest : partial) highest = absent;
  for (int start = 0; start < experts; start += kit::kPartialSums) {
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) {
      partial[i] = hn::Max(partial[i], hn::Load(kFloats, values + start + i * kLanes));
    }
  }
  const Floats highest = fold<Highest, kit::kPartialSums>(partial);

  HWY_UNROLL(8)
  for (Floats& sum : partial) sum = hn::Zero(kFloats);
  for (float* step = values; step < values + size; step += kStep) {
    for (int first = 0; first < kStep / kLanes; first += kBundled) {
      Bundle z;
      HWY_UNROLL(4)
      for (int i = 0; i < kBundled; ++i) z.part[i] = hn::Load(kFloats, step + (first + i) * kLanes);
      const Bundle terms = BundleExact::softmax_term(z, BundleLanes::all(highest));
      HWY_UNROLL(4)
      for (int i = 0; i < kBundled; ++i) {
        hn::Store(terms.part[i], kFloats, step + (first + i) * kLanes);
        Floats& sum = partial[(first + i) % kVectors];
        sum = hn::Add(sum, terms.part[i]);
      }
    }
  }
  const Floats factor = Exact::softmax_factor(fold<Sum, kit::kPartialSums>(partial));
  tile.softmax[row] = {hn::GetLane(highest), hn::GetLane(factor)};
  return values;
}

// Writes score(row) + bias as keys, and leaves the scores in scratch until the next row.
// The row holds at least a vector, and the last ones overlap.
template <class Element, class Score>
MOER_INLINE void add_bias(const Tile& tile, const Element* values, int32_t* keys,
                          const Score& score) {
  const auto* bias = tile.at<float>(tile.plan.bias);
  auto* kept = tile.at<float>(tile.plan.scores);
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

inline HWY_NOINLINE HWY_FLATTEN void score_keys(Tile& tile, int row, int32_t* keys) {
  const moer_routing& routing = tile.batch.routing;
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    const float* terms = sum_softmax(tile, row);
    const Bundle factor = BundleLanes::all(tile.softmax[row].factor);
    add_bias(tile, terms, keys,
             [&](Bundle term) HWY_ATTR { return BundleLanes::mul(term, factor); });
  } else if (routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
    add_bias(tile, capped_logits(tile, row), keys,
             [](Bundle z) HWY_ATTR { return BundleExact::sqrtsoftplus(z); });
  } else if (routing.scoring_func == MOER_SCORING_NONE) {
    add_bias(tile, capped_logits(tile, row), keys,
             [](Bundle z) HWY_ATTR { return BundleExact::given_score(z); });
  } else {
    // The sigmoid cleans its own input, so it can mostly read the caller's row.
    const bool direct = routing.logit_softcap == 0 && routing.num_experts >= kLanes;
    const void* values = direct ? tile.logits[row] : capped_logits(tile, row);
    with_element(direct ? tile.dtype : MOER_F32, [&](auto* type) HWY_ATTR {
      add_bias(tile, static_cast<decltype(type)>(values), keys,
               [](Bundle z) HWY_ATTR { return BundleExact::sigmoid(z); });
    });
  }
}

MOER_INLINE void logit_keys(const Tile& tile, int32_t* keys, int stride) {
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

// Writes each row's keys, `stride` apart, and notes its softmax if weights will need it.
inline HWY_NOINLINE void make_keys(Tile& tile, int32_t* keys, int stride) {
  const moer_routing& routing = tile.batch.routing;
  if (kit::keys_are_scores(routing)) {
    for (int row = 0; row < tile.count; ++row) score_keys(tile, row, keys + row * stride);
  } else {
    logit_keys(tile, keys, stride);
    for (int row = 0; tile.plan.sums_all && row < tile.count; ++row) sum_softmax(tile, row);
  }
  for (int row = 0; routing.num_experts < kLanes && row < tile.count; ++row) {
    hn::StoreU(hn::Set(kInts, kNoKey), kInts, keys + row * stride + routing.num_experts);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
