// Placing and mapping a token's slots, and writing its outputs.
#pragma once

#include "gpu/select/weigh.hpp"

namespace moe_router::simt {

// Adds the lanes' terms to `sum` in the lanes' order. A sum from +0 is never -0, so zeros are
// skipped.
template <WarpLike Warp>
MOER_DEVICE void add_in_order(const Warp& warp, float term, float& sum) {
  MOER_NO_UNROLL
  for (uint32_t lanes = warp.ballot(term != 0.0F); lanes != 0; lanes &= lanes - 1) {
    const int lowest = count_bits(~lanes & (lanes - 1));
    sum += kit::float_of(warp.shuffle(kit::bits_of(term), lowest));
  }
}

template <WarpLike Warp, int kSlots>
MOER_DEVICE void store_plain(const Warp& warp, const SelectJob& job, Token token,
                             const int32_t (&ids)[kSlots], const float (&weights)[kSlots]) {
  // Constants, so that the compiler drops the test of each option.
  kit::Batch plain = job.batch;
  plain.packed = {};
  plain.ids.dtype = MOER_I32;
  each_slot<kSlots>(warp, job,
                    [&](int j, int slot) { plain.store(token.index, slot, ids[j], weights[j]); });
}

// Returns the slot's term of dropped_weight.
template <WarpLike Warp>
MOER_DEVICE float store_routed(const kit::Batch& batch, Token token, int slot, int32_t logical,
                               float weight) {
  if (batch.logical_ids) batch.logical_ids.row<int32_t>(token.index)[slot] = logical;
  const int32_t physical = batch.place(token.index, logical);
  if (batch.expert_load && physical != kit::kNoExpert) {
    Warp::add_one(batch.expert_load.row<int32_t>(physical));
  }
  return batch.store_mapped(token.index, slot, physical, batch.scale(logical, weight));
}

template <WarpLike Warp, int kSlots>
MOER_DEVICE void store(const Warp& warp, const SelectJob& job, Token token,
                       const int32_t (&ids)[kSlots], const float (&weights)[kSlots],
                       const Weigher& weigher, bool padding) {
  const kit::Batch& batch = job.batch;
  const moer_routing& routing = batch.routing;
  float terms[kSlots] = {};
  each_slot<kSlots>(warp, job, [&](int j, int slot) {
    terms[j] = store_routed<Warp>(batch, token, slot, ids[j], weights[j]);
  });
  float dropped = 0.0F;
  if (batch.dropped_weight) unrolled<kSlots>([&](int j) { add_in_order(warp, terms[j], dropped); });

  MOER_NO_UNROLL
  for (int first = 0; first < routing.num_fused_shared_experts; first += Warp::kWidth) {
    const int shared = first + warp.lane();
    float term = 0.0F;
    if (shared < routing.num_fused_shared_experts) {
      term = batch.store_mapped(token.index, routing.top_k + shared,
                                padding ? kit::kNoExpert : routing.num_physical_experts + shared,
                                weigher.shared_weight(job, token, shared));
    }
    if (batch.dropped_weight) add_in_order(warp, term, dropped);
  }
  if (batch.dropped_weight && warp.lane() == 0)
    *batch.dropped_weight.row<float>(token.index) = dropped;
}

}  // namespace moe_router::simt
