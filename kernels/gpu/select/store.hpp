// Placing a row's slots and writing its outputs.
#pragma once

#include "gpu/select/scores.hpp"

namespace moe_router::simt {

template <WarpLike Warp, int kSlots>
MOER_DEVICE void store(const Warp& warp, const SelectJob& job, Row row,
                       const int32_t (&ids)[kSlots], const float (&weights)[kSlots], bool padding) {
  const kit::Batch& batch = job.batch;
  if (job.plain_stores) {
    // Constants, so that the compiler drops the test of each option.
    kit::Batch plain = batch;
    plain.packed = {};
    plain.ids.dtype = MOER_I32;
    each_slot<kSlots>(warp, job,
                      [&](int j, int slot) { plain.store(row.index, slot, ids[j], weights[j]); });
    return;
  }
  each_slot<kSlots>(warp, job, [&](int j, int slot) {
    const int32_t logical = padding ? kit::kNoExpert : ids[j];
    const int32_t physical = batch.store_routed(row.index, slot, logical, weights[j]);
    if (batch.expert_load && physical != kit::kNoExpert) {
      Warp::add_one(batch.expert_load.row<int32_t>(physical));
    }
  });
  MOER_NO_UNROLL
  for (int shared = warp.lane(); shared < batch.routing.num_fused_shared_experts;
       shared += Warp::kWidth) {
    batch.store_shared(row.index, shared, padding);
  }
}

}  // namespace moe_router::simt
