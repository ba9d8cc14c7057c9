// Placement and stores: from a tile's picks to the caller's tensors. Each optional input or output
// is a pass of its own over the picks, so that an absent one costs one branch per tile.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/select/served.hpp"
#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Adds to expert_load. A long run of rows counts in scratch first, and saves most of the atomics.
class LoadCounter {
 public:
  MOER_INLINE LoadCounter(const Tile& tile, int64_t rows) : batch_(tile.batch) {
    const int experts = batch_.routing.num_physical_experts;
    if (!batch_.expert_load || !tile.plan.counts_locally || rows * batch_.routing.top_k < experts)
      return;
    local_ = tile.at<uint32_t>(tile.plan.load) + 1;  // empty slots land at -1
    std::fill_n(local_ - 1, experts + 1, 0);
  }

  // Adds what was counted in scratch.
  MOER_INLINE void finish() const {
    if (local_ == nullptr) return;
    for (int id = 0; id < batch_.routing.num_physical_experts; ++id) {
      if (local_[id] != 0) add(id, local_[id]);
    }
  }

  MOER_INLINE void count(const int32_t* ids, int size) const {
    if (uint32_t* local = local_; local != nullptr) {
      HWY_UNROLL(4)
      for (int i = 0; i < size; ++i) ++local[ids[i]];
      return;
    }
    for (int i = 0; i < size; ++i) {
      if (ids[i] != kit::kNoExpert) add(ids[i], 1);
    }
  }

 private:
  MOER_INLINE void add(int32_t id, uint32_t count) const {
    std::atomic_ref(*batch_.expert_load.row<uint32_t>(id))
        .fetch_add(count, std::memory_order_relaxed);
  }

  const kit::Batch& batch_;
  uint32_t* local_ = nullptr;
};

inline HWY_NOINLINE void emit_padding(const kit::Batch& batch, int64_t token) {
  for (int slot = 0; slot < batch.routing.top_k; ++slot) {
    static_cast<void>(batch.store_routed(token, slot, kit::kNoExpert, 0.0F));
  }
  for (int i = 0; i < batch.routing.num_fused_shared_experts; ++i)
    batch.store_shared(token, i, true);
  if (batch.dropped_weight) *batch.dropped_weight.row<float>(token) = 0;
}

// Copies a dense tile whole. Otherwise each row's top_k slots, which are more than K / 2, go as two
// halves that may overlap.
template <int K, class Slot>
MOER_INLINE void copy_slots(const Tile& tile, const Slot* from, const kit::View tensor) {
  if (tile.is_dense && tensor.stride == K && tile.batch.routing.top_k == K) {
    Slot* to = tensor.row<Slot>(tile.tokens[0]);
    const hn::ScalableTag<Slot> slots;
    HWY_UNROLL(8)
    for (int i = 0; i < kLanes * K; i += kLanes)
      hn::StoreU(hn::Load(slots, from + i), slots, to + i);
    return;
  }
  constexpr int kHalf = (K + 1) / 2;
  const int second = tile.batch.routing.top_k - kHalf;
  for (int row = 0, count = tile.count; row < count; ++row, from += K) {
    Slot* to = tensor.row<Slot>(tile.tokens[row]);
    std::memcpy(to, from, kHalf * sizeof(Slot));
    std::memcpy(to + second, from + second, kHalf * sizeof(Slot));
  }
}

inline HWY_NOINLINE void copy_as_i64(const Tile& tile, int list_size, const int32_t* ids) {
  const kit::View tensor = tile.batch.ids;
  const int top_k = tile.batch.routing.top_k;
  for (int row = 0, count = tile.count; row < count; ++row, ids += list_size) {
    std::copy_n(ids, top_k, tensor.row<int64_t>(tile.tokens[row]));
  }
}

inline HWY_NOINLINE void scale(const Tile& tile, int list_size, const int32_t* ids,
                               float* weights) {
  const int top_k = tile.batch.routing.top_k;
  for (int row = 0; row < tile.count; ++row, ids += list_size, weights += list_size) {
    for (int slot = 0; slot < top_k; ++slot)
      weights[slot] = tile.batch.scale(ids[slot], weights[slot]);
  }
}

// Adding 0 turns -0 into +0.
MOER_INLINE float shared_weight(const Tile& tile, const moer_routing& routing, int row,
                                int shared) {
  return routing.shared_weight_func == MOER_SHARED_WEIGHT_CONSTANT
             ? routing.shared_expert_weight + 0.0F
             : tile.shared_weights(shared)[row];
}

// Stores every column by the kit's rules.
inline HWY_NOINLINE void store_each(const Tile& tile, int list_size, const int32_t* ids,
                                    const float* weights) {
  const kit::Batch batch = tile.batch;  // a copy that the stores can't change stays in registers
  const moer_routing& routing = batch.routing;
  for (int row = 0; row < tile.count; ++row, ids += list_size, weights += list_size) {
    const int64_t token = tile.tokens[row];
    float dropped = 0;
    const auto store = [&](int column, int32_t id, float weight) {
      if (!batch.expert_map) return batch.store(token, column, id, weight);
      dropped += batch.store_mapped(token, column, id, weight);
    };
    for (int slot = 0; slot < routing.top_k; ++slot) store(slot, ids[slot], weights[slot]);
    for (int i = 0; i < routing.num_fused_shared_experts; ++i) {
      store(routing.top_k + i, routing.num_physical_experts + i,
            shared_weight(tile, routing, row, i));
    }
    if (batch.dropped_weight) *batch.dropped_weight.row<float>(token) = dropped;
  }
}

// The shared experts' columns, for kCopiedUses.
template <class Id>
HWY_NOINLINE void store_shared(const Tile& tile) {
  const moer_routing routing = tile.batch.routing;
  const kit::View ids = tile.batch.ids;
  const kit::View weights = tile.batch.weights;
  for (int i = 0; i < routing.num_fused_shared_experts; ++i) {
    for (int row = 0, count = tile.count; row < count; ++row) {
      ids.row<Id>(tile.tokens[row])[routing.top_k + i] = routing.num_physical_experts + i;
      weights.row<float>(tile.tokens[row])[routing.top_k + i] =
          shared_weight(tile, routing, row, i);
    }
  }
}

template <int K>
MOER_INLINE void fill_empty_slots(const Tile& tile, Picks<K>& picks) {
  const Ints padding_id = hn::Set(kInts, tile.batch.routing.padding_id);
  for (int i = 0; i < tile.count * K; i += kLanes) {
    const Ints ids = hn::Load(kInts, picks.ids + i);
    const auto empty = hn::RebindMask(kFloats, hn::Lt(ids, hn::Zero(kInts)));
    hn::Store(hn::IfThenZeroElse(empty, hn::Load(kFloats, picks.values + i)), kFloats,
              picks.values + i);
    hn::Store(hn::Max(ids, padding_id), kInts, picks.ids + i);
  }
}

template <int K>
MOER_INLINE void emit(const Tile& tile, Picks<K>& picks, const LoadCounter& load) {
  const kit::Batch& batch = tile.batch;
  if (batch.logical_ids) copy_slots<K>(tile, picks.ids, batch.logical_ids);
  if (batch.expert_scale) scale(tile, K, picks.ids, picks.values);
  if (batch.replica_count) place(batch, tile.tokens, tile.count, picks.ids, K);
  if (batch.expert_load) load.count(picks.ids, tile.count * K);
  if (!passes_only<kCopiedUses>(batch)) return store_each(tile, K, picks.ids, picks.values);
  if (batch.replica_count || tile.method == Method::kGiven) fill_empty_slots(tile, picks);
  const bool wide = batch.ids.dtype == MOER_I64;
  wide ? copy_as_i64(tile, K, picks.ids) : copy_slots<K>(tile, picks.ids, batch.ids);
  copy_slots<K>(tile, picks.values, batch.weights);
  if (batch.routing.num_fused_shared_experts == 0) return;
  wide ? store_shared<int64_t>(tile) : store_shared<int32_t>(tile);
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
