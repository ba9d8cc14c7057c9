// The kernels of a plan. One tile takes SortTiles alone; more take CountTiles and ScanTiles first.
//
// sorted_slots and block_experts are first filled with their padding, and the slots are then
// written over it. A block of B rows always starts with a slot, which writes the block's expert.
#pragma once

#include "gpu/dispatch/tile_sort.hpp"

namespace moe_router::simt {

// Shared memory starts with a word for each warp, and the counters follow.
constexpr int kWarpTotalWords = kMaxThreads / 16;

// A block's even share of a vector.
struct Share {
  int64_t begin, end;

  template <BlockLike Block>
  static MOER_DEVICE Share of(const Block& block, int64_t length) {
    const int64_t each = length / block.blocks() + 1;
    return {each * block.index(), smaller(each * (block.index() + 1), length)};
  }

  [[nodiscard]] MOER_DEVICE bool holds(int64_t index) const {
    return index >= begin && index < end;
  }

  template <BlockLike Block>
  MOER_DEVICE void fill(const Block& block, const kit::View& vector, int32_t value) const {
    MOER_UNROLL_4
    for (int64_t i = begin + thread_of(block); i < end; i += kMaxThreads) {
      *vector.row<int32_t>(i) = value;
    }
  }
};

// The part of sorted_slots and block_experts that a block may write.
struct Shares {
  Share rows, blocks;

  template <BlockLike Block>
  static MOER_DEVICE Shares pad(const Block& block, const kit::PlanBatch& batch) {
    const Shares own{Share::of(block, batch.num_rows), Share::of(block, batch.num_blocks)};
    own.rows.fill(block, batch.sorted_slots, batch.slots);
    own.blocks.fill(block, batch.block_experts, kit::kNoExpert);
    return own;
  }
};

// Blocks beyond the tiles only help with the padding.
struct CountTiles {
  using Job = PlanJob;
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    Shares::pad(block, job.batch);
    if (block.index() >= job.tiles) return;
    TileSort<Block> sort(block, job, block.index(), block.shared() + kWarpTotalWords);
    sort.count();
    for (int run = thread_of(block); run < job.runs; run += kMaxThreads) {
      job.counts_of_tile(block.index())[run] = static_cast<int32_t>(sort.count_of(run));
    }
  }
};

// A thread takes a run, and replaces each tile's count with that of the tiles before it.
struct ScanTiles {
  using Job = PlanJob;
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    constexpr int kInFlight = 16;
    const int run = block.index() * threads_of(block) + thread_of(block);
    if (run >= job.runs) return;
    int32_t total = 0;
    MOER_NO_UNROLL
    for (int first = 0; first < job.tiles; first += kInFlight) {
      int32_t counts[kInFlight];
      unrolled<kInFlight>([&](int i) {
        counts[i] = first + i < job.tiles ? job.counts_of_tile(first + i)[run] : 0;
      });
      unrolled<kInFlight>([&](int i) {
        if (first + i < job.tiles) job.counts_of_tile(first + i)[run] = total;
        total += counts[i];
      });
    }
    job.counts_of_tile(job.tiles)[run] = total;
  }
};

// A block sorts a tile. A lone tile is sorted by every block, each for its share of the rows: the
// padding may be far longer than the slots, and a barrier can order only a block's own writes.
struct SortTiles {
  using Job = PlanJob;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const kit::PlanBatch& batch = job.batch;
    const bool lone = job.tiles == 1;
    const int tile = lone ? 0 : block.index();
    const Shares own =
        lone ? Shares::pad(block, batch) : Shares{{0, batch.num_rows}, {0, batch.num_blocks}};

    TileSort<Block> sort(block, job, tile, block.shared() + kWarpTotalWords);
    sort.count();
    lay_out_runs(block, job, tile, sort);

    const bool writes_slot_rows = batch.slot_rows && block.index() == tile;
    const auto width = static_cast<uint32_t>(batch.width);
    const auto block_size = static_cast<uint32_t>(batch.block_size);
    sort.scatter([&](uint32_t slot, int32_t run, uint32_t row) {
      if (writes_slot_rows) {
        batch.slot_rows.row<uint32_t>(slot / width)[slot % width] = run == kNoRun ? ~0U : row;
      }
      if (run == kNoRun) return;
      if (own.rows.holds(row)) *batch.sorted_slots.row<uint32_t>(row) = slot;
      if (row % block_size == 0 && own.blocks.holds(row / block_size)) {
        *batch.block_experts.row<int32_t>(row / block_size) = job.expert_of(run);
      }
    });
  }

 private:
  // The sum of `value` over the threads before this one.
  template <BlockLike Block>
  static MOER_DEVICE uint32_t exclusive_scan(const Block& block, uint32_t value) {
    uint32_t before = 0;
    MOER_UNROLL
    for (int bit = 1; bit < Block::kWidth; bit *= 2) {
      const uint32_t other_half = block.shuffle_xor(value, bit);
      before += (block.lane() & bit) != 0 ? other_half : 0;
      value += other_half;
    }
    uint32_t* warp_totals = block.shared();
    if (block.lane() == 0) warp_totals[block.warp()] = value;
    block.sync_block();
    return before + block.sum(block.lane() < block.warp() ? warp_totals[block.lane()] : 0);
  }

  // Finds where each run starts. A thread takes some neighbouring runs.
  template <BlockLike Block>
  static MOER_DEVICE void lay_out_runs(const Block& block, const Job& job, int tile,
                                       const TileSort<Block>& sort) {
    const bool lone = job.tiles == 1;
    const int each = (job.runs + kMaxThreads - 1) / kMaxThreads;
    const int begin = thread_of(block) * each;
    const int end = smaller(begin + each, job.runs);
    const auto total_of = [&](int run) {
      return lone ? sort.count_of(run) : static_cast<uint32_t>(job.counts_of_tile(job.tiles)[run]);
    };
    const auto rows_for = [size = static_cast<uint32_t>(job.batch.block_size)](uint32_t slots) {
      return (slots + size - 1) / size * size;
    };

    uint32_t rows = 0;
    MOER_NO_UNROLL
    for (int run = begin; run < end; ++run) rows += rows_for(total_of(run));
    uint32_t start = exclusive_scan(block, rows);
    MOER_NO_UNROLL
    for (int run = begin; run < end; ++run) {
      const uint32_t total = total_of(run);
      sort.start_run_at(run, start + (lone ? 0 : job.counts_of_tile(tile)[run]));
      const uint32_t next = start + rows_for(total);
      if (block.index() == 0) store_run(job.batch, job.expert_of(run), total, start, next);
      start = next;
    }
  }

  static MOER_DEVICE void store_run(const kit::PlanBatch& batch, int32_t expert, uint32_t count,
                                    uint32_t start, uint32_t end) {
    if (expert == kit::kNoExpert) return;
    if (batch.counts) *batch.counts.row<uint32_t>(expert) = count;
    if (batch.offsets) *batch.offsets.row<uint32_t>(expert) = start;
    if (expert + 1 < batch.num_experts) return;
    if (batch.offsets) *batch.offsets.row<uint32_t>(expert + 1) = end;
    if (batch.num_padded) *batch.num_padded.row<uint32_t>(0) = end;
  }
};

}  // namespace moe_router::simt
