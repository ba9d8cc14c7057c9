// The weights of `scoring_func: sparsemixer`: each of the two picks gets its share of a softmax
// over the experts whose logits are near its own.
#pragma once

#include "cpu/select/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// The ordered sum of the terms of padded logits.
MOER_INLINE float sum_mixer_terms(const moer_routing& routing, const float* values, float picked,
                                  Floats highest) {
  Floats partial[kPartialVectors];
  for (Floats& sum : partial) sum = hn::Zero(kFloats);
  for (int start = 0; start < routing.num_experts; start += kit::kPartialSums) {
    HWY_UNROLL(4)
    for (int i = 0; i < kPartialVectors; ++i) {
      if (start + i * kLanes >= routing.num_experts) break;
      const Floats z = hn::Load(kFloats, values + start + i * kLanes);
      partial[i] = hn::Add(partial[i], Exact::mixer_term(z, hn::Set(kFloats, picked), highest,
                                                         routing.jitter_epsilon));
    }
  }
  return hn::GetLane(fold<VectorLanes::add, kit::kPartialSums>(partial));
}

// With an aligned store, which the next load can take whole.
MOER_INLINE void remove_expert(float* values, int32_t id) {
  float* part = values + id / kLanes * kLanes;
  const auto is_it =
      hn::RebindMask(kFloats, hn::Eq(hn::Iota(kInts, 0), hn::Set(kInts, id % kLanes)));
  hn::Store(hn::IfThenElse(is_it, hn::Set(kFloats, kAbsent), hn::Load(kFloats, part)), kFloats,
            part);
}

inline HWY_NOINLINE void weigh_mixer(const Tile& tile, const int32_t* ids, float* weights) {
  constexpr int kPicks = 2;
  const moer_routing& routing = tile.batch.routing;
  const int experts = routing.num_experts;
  HWY_ALIGN float picked[kPicks * kLanes] = {};
  HWY_ALIGN float highest[kPicks * kLanes] = {};
  HWY_ALIGN float sums[kPicks * kLanes];
  std::fill_n(sums, kPicks * kLanes, 1.0F);
  for (int row = 0; row < tile.count; ++row) {
    float* values = capped_logits(tile, row);
    pad_logits(values, experts, kit::round_up(experts, kLanes));
    for (int slot = row * kPicks; slot < (row + 1) * kPicks; ++slot) {
      if (ids[slot] == kit::kNoExpert) continue;
      // A repeated id finds its logit gone, and so weighs 0.
      picked[slot] = values[ids[slot]];
      const Floats top = highest_of(values, experts);
      highest[slot] = hn::GetLane(top);
      sums[slot] = sum_mixer_terms(routing, values, picked[slot], top);
      remove_expert(values, ids[slot]);
    }
  }
  for (int i = 0; i < tile.count * kPicks; i += kLanes) {
    const Floats share =
        hn::Mul(Exact::softmax_term(hn::Load(kFloats, picked + i), hn::Load(kFloats, highest + i)),
                Exact::softmax_factor(hn::Load(kFloats, sums + i)));
    hn::Store(Exact::weight(routing, share, share), kFloats, weights + i);  // not renormalized
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
