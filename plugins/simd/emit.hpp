// Steps 8 to 10: from a tile's picks to the caller's tensors.
#pragma once

#include <atomic>

#include "simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

inline void emit_padding(const kit::Batch& batch, int64_t row) {
  for (int slot = 0; slot < batch.routing.top_k; ++slot) {
    static_cast<void>(batch.store_routed(row, slot, kit::kNoExpert, 0.0F));
  }
  for (int i = 0; i < batch.routing.num_fused_shared_experts; ++i) batch.store_shared(row, i, true);
}

// Copies more than K / 2 and at most K slots, in two halves that may overlap.
template <int K, class Slot>
MOER_INLINE void copy_slots(const Slot* from, int count, Slot* to) {
  constexpr int kHalf = (K + 1) / 2;
  std::memcpy(to, from, kHalf * sizeof(Slot));
  std::memcpy(to + count - kHalf, from + count - kHalf, kHalf * sizeof(Slot));
}

inline HWY_NOINLINE void emit_slots(const kit::Batch& batch, int64_t row, const int32_t* ids,
                                    const float* weights) {
  for (int slot = 0; slot < batch.routing.top_k; ++slot) {
    const int32_t id = batch.store_routed(row, slot, ids[slot], weights[slot]);
    if (batch.expert_load && id != kit::kNoExpert) {
      std::atomic_ref(*batch.expert_load.row<int32_t>(id)).fetch_add(1, std::memory_order_relaxed);
    }
  }
  for (int i = 0; i < batch.routing.num_fused_shared_experts; ++i)
    batch.store_shared(row, i, false);
}

template <int K>
MOER_INLINE void emit(const Tile& tile, const Picks<K>& picks) {
  const kit::Batch& batch = tile.batch;
  const bool plain = !batch.ids_are_given() && !batch.expert_scale && !batch.replica_count &&
                     !batch.logical_ids && !batch.packed && !batch.expert_load &&
                     batch.ids.dtype == MOER_I32 && batch.routing.num_fused_shared_experts == 0;
  const int top_k = batch.routing.top_k;
  for (int lane = 0; lane < tile.count; ++lane) {
    const int64_t row = tile.rows[lane];
    if (plain) {
      copy_slots<K>(picks.ids + lane * K, top_k, batch.ids.row<int32_t>(row));
      copy_slots<K>(picks.values + lane * K, top_k, batch.weights.row<float>(row));
    } else {
      emit_slots(batch, row, picks.ids + lane * K, picks.values + lane * K);
    }
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
