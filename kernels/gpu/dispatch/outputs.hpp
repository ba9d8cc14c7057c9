// What the kernels of a plan share. A run is an expert's slots, or the empty ones.
//
// sorted_slots and block_experts are first filled with their padding, and the slots are then
// written over it. A block of B rows always starts with a slot, which writes the block's expert.
#pragma once

#include "gpu/block.hpp"
#include "moe_router/kit/dispatch_batch.hpp"

namespace moe_router::simt {

constexpr int32_t kNoRun = -1;

// The entries of a vector that one block of threads writes.
struct Share {
  int64_t begin, end;

  template <BlockLike Block>
  static MOER_DEVICE Share of(const Block& block, int64_t each, int64_t length) {
    return {each * block.index(), smaller(each * (block.index() + 1), length)};
  }

  [[nodiscard]] MOER_DEVICE bool holds(int64_t index) const {
    return index >= begin && index < end;
  }

  template <BlockLike Block>
  MOER_DEVICE void fill(const Block& block, const kit::View& vector, int32_t value) const {
    MOER_NO_UNROLL
    for (int64_t i = begin + thread_of(block); i < end; i += threads_of(block)) {
      *vector.row<int32_t>(i) = value;
    }
  }
};

// Of sorted_slots and of block_experts.
struct Shares {
  Share rows, blocks;
};

struct PlanOutputs {
  kit::PlanBatch batch;
  int32_t runs;      // L, or with the empty slots first, L + 1
  int32_t run_bits;  // enough for 0 to `runs`
  // The length of each share, in the launch that pads.
  int64_t rows_per_share, blocks_per_share;

  [[nodiscard]] MOER_INLINE int32_t run_of(int64_t id) const {
    static_assert(kit::kNoExpert == -1 && kNoRun == -1);
    return batch.expert_for(id) + (batch.empty_first ? 1 : 0);
  }

  // kit::kNoExpert for the run of empty slots.
  [[nodiscard]] MOER_INLINE int32_t expert_of(int32_t run) const {
    return batch.empty_first ? run - 1 : run;
  }

  template <BlockLike Block>
  MOER_DEVICE Shares pad(const Block& block) const {
    const Shares own{Share::of(block, rows_per_share, batch.num_rows),
                     Share::of(block, blocks_per_share, batch.num_blocks)};
    own.rows.fill(block, batch.sorted_slots, batch.slots);
    own.blocks.fill(block, batch.block_experts, kit::kNoExpert);
    return own;
  }

  // A run of `count` slots, in the rows from `start` up to `end`.
  MOER_DEVICE void store_run(int32_t run, uint32_t count, uint32_t start, uint32_t end) const {
    const int32_t expert = expert_of(run);
    if (expert == kit::kNoExpert) return;
    if (batch.counts) *batch.counts.row<uint32_t>(expert) = count;
    if (batch.offsets) *batch.offsets.row<uint32_t>(expert) = start;
    if (expert == 0 && batch.num_empty_blocks) {
      *batch.num_empty_blocks.row<uint32_t>(0) = start / batch.block_size;
    }
    if (expert + 1 < batch.num_experts) return;
    if (batch.offsets) *batch.offsets.row<uint32_t>(expert + 1) = end;
    if (batch.num_padded) *batch.num_padded.row<uint32_t>(0) = end;
  }
};

}  // namespace moe_router::simt
