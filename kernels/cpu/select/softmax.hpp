// The softmax over all experts.
#pragma once

#include "cpu/select/bundle.hpp"
#include "cpu/select/fold.hpp"
#include "cpu/select/logits.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Fills a row of logits up to whole vectors. Cleaned logits are finite, so its softmax term is 0.
constexpr float kAbsent = -std::numeric_limits<float>::infinity();

// The vectors that hold kit::ordered_sum's partial sums.
constexpr int kPartialVectors = kit::kPartialSums / kLanes;

MOER_INLINE void pad_logits(float* values, int experts, int size) {
  for (int i = experts; i < size; i += kLanes)
    hn::StoreU(hn::Set(kFloats, kAbsent), kFloats, values + i);
}

// The highest of padded logits, in all lanes.
MOER_INLINE Floats highest_of(const float* values, int experts) {
  Floats highest = hn::Load(kFloats, values);
  for (int i = kLanes; i < experts; i += kLanes)
    highest = hn::Max(highest, hn::Load(kFloats, values + i));
  return fold_lanes<higher, kLanes>(highest);
}

// Leaves the row's capped logits in scratch, padded to `size`, and returns the highest.
MOER_INLINE Floats load_softmax_row(const Tile& tile, int row, int size) {
  const int experts = tile.batch.routing.num_experts;
  auto* values = tile.at<float>(tile.plan.row);
  if (tile.batch.routing.logit_softcap != 0 || experts < kLanes) {
    pad_logits(capped_logits(tile, row), experts, size);
    return highest_of(values, experts);
  }
  Floats highest = hn::Set(kFloats, kAbsent);
  with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
    for_each_vector(static_cast<decltype(type)>(tile.logits[row]), experts,
                    [&](ptrdiff_t offset, Floats z) MOER_LAMBDA {
                      z = Exact::clean(z);
                      highest = hn::Max(highest, z);
                      hn::StoreU(z, kFloats, values + offset);
                    });
  });
  pad_logits(values, experts, size);
  return fold_lanes<higher, kLanes>(highest);
}

// Notes the row's softmax in the tile, and returns its terms.
inline HWY_NOINLINE const float* sum_softmax(Tile& tile, int row) {
  constexpr int kStep = std::max(kPartialVectors, kBundled) * kLanes;
  static_assert(kStep <= kRowSlack);
  const int size = kit::round_up(tile.batch.routing.num_experts, kStep);
  const Floats highest = load_softmax_row(tile, row, size);
  auto* values = tile.at<float>(tile.plan.row);

  Floats partial[kPartialVectors];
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
        Floats& sum = partial[(first + i) % kPartialVectors];
        sum = hn::Add(sum, terms.part[i]);
      }
    }
  }
  const Floats factor = Exact::softmax_factor(fold<VectorLanes::add, kit::kPartialSums>(partial));
  tile.softmax[row] = {hn::GetLane(highest), hn::GetLane(factor)};
  return values;
}

MOER_INLINE void sum_softmax_for_weights(Tile& tile) {
  if (tile.plan.weighed_by != Weights::kSoftmaxOfAll) return;
  for (int row = 0; row < tile.count; ++row) sum_softmax(tile, row);
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
