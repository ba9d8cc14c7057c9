// Weights that need more than a pick's own score: those of gated shared experts, and true ratios.
// Here lanes are rows, and there is a vector for each column of the output.
#pragma once

#include <bit>

#include "cpu/select/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Each row's capped logit in column_of(row), or kAbsent where that is kit::kNoExpert.
template <class Column>
MOER_INLINE Floats gather_logits(const Tile& tile, const Column& column_of) {
  RowInts columns(hn::Set(kInts, kit::kNoExpert));
  HWY_ALIGN float logits[kLanes] = {};
  with_element(tile.dtype, [&](auto* type) MOER_LAMBDA {
    for (int row = 0; row < tile.count; ++row) {
      columns.of[row] = column_of(row);
      logits[row] =
          widen(static_cast<decltype(type)>(tile.logits[row])[std::max(columns.of[row], 0)]);
    }
  });
  const float cap = tile.batch.routing.logit_softcap;
  const Floats z = Exact::clean(hn::Load(kFloats, logits));
  const auto absent = hn::RebindMask(kFloats, hn::Lt(columns.all(), hn::Zero(kInts)));
  return hn::IfThenElse(absent, hn::Set(kFloats, kAbsent), cap != 0 ? Exact::softcap(z, cap) : z);
}

// For `shared_weight_func: sigmoid`. Adding 0 turns -0 into +0.
inline HWY_NOINLINE void weigh_shared(const Tile& tile) {
  const moer_routing& routing = tile.batch.routing;
  for (int i = 0; i < routing.num_fused_shared_experts; ++i) {
    const Floats z = gather_logits(tile, [&](int) { return routing.num_experts + i; });
    const Floats weight =
        hn::Mul(Exact::sigmoid(z), hn::Set(kFloats, routing.shared_expert_weight));
    hn::Store(hn::Add(weight, hn::Zero(kFloats)), kFloats, tile.shared_weights(i));
  }
}

// kit::ordered_sum in each lane.
MOER_INLINE Floats ordered_sum(const Floats* terms, int count) {
  const int width = std::min<int>(std::bit_ceil(static_cast<unsigned>(count)), kit::kPartialSums);
  Floats partial[kit::kPartialSums];
  for (int i = 0; i < width; ++i) {
    partial[i] = hn::Zero(kFloats);
    for (int term = i; term < count; term += width) partial[i] = hn::Add(partial[i], terms[term]);
  }
  for (int half = width / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial[i] = hn::Add(partial[i], partial[i + half]);
  }
  return partial[0];
}

// For Weights::kRatios. Rows are `list_size` slots apart. Joint shared experts follow the picks as
// terms, which leaves their weights at tile.shared_weights.
inline HWY_NOINLINE void weigh_ratios(const Tile& tile, int list_size, const int32_t* ids,
                                      float* weights) {
  const moer_routing& routing = tile.batch.routing;
  const int top_k = routing.top_k;
  const bool joint = routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT;
  const int count = top_k + (joint ? routing.num_fused_shared_experts : 0);
  auto* terms = tile.at<Floats>(tile.plan.terms);

  Floats highest = hn::Set(kFloats, kit::kLowest);
  for (int slot = 0; slot < count; ++slot) {
    terms[slot] = gather_logits(tile, [&](int row) {
      return slot < top_k ? ids[row * list_size + slot] : routing.num_experts + slot - top_k;
    });
    highest = hn::Max(highest, terms[slot]);
  }
  const bool scales_up = kit::weighs_ratio_terms(routing);
  for (int slot = 0; slot < count; ++slot) {
    const Floats z = terms[slot];
    const Floats term = scales_up ? Exact::ratio_term(routing.scoring_func, z, highest)
                                  : Exact::score(routing.scoring_func, z);
    terms[slot] = hn::IfThenZeroElse(hn::Eq(z, hn::Set(kFloats, kAbsent)), term);
  }
  const Floats sum = ordered_sum(terms, count);
  for (int slot = 0; slot < count; ++slot) terms[slot] = Exact::weight(routing, terms[slot], sum);

  const auto* by_slot = tile.at<float>(tile.plan.terms);
  for (int row = 0; row < tile.count; ++row, weights += list_size) {
    for (int slot = 0; slot < top_k; ++slot) weights[slot] = by_slot[slot * kLanes + row];
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
