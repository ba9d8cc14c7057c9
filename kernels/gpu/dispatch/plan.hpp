// The kernels of a plan of many slots. One tile takes SortTiles alone, and more take CountTiles
// first.
#pragma once

#include "gpu/dispatch/tile_sort.hpp"
#include "gpu/elements.hpp"

namespace moe_router::simt {

// Shared memory starts with a word for each warp, and the counters follow.
constexpr int kWarpTotalWords = kMaxThreads / 16;

// Blocks beyond the tiles only help with the padding.
struct CountTiles {
  using Job = TileJob;
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    job.pad(block);
    if (block.index() >= job.tiles) return;
    TileSort<Block> sort(block, job, block.index(), block.shared() + kWarpTotalWords);
    sort.count();
    for (int run = thread_of(block); run < job.runs; run += kMaxThreads) {
      job.tile_counts[block.index() * job.runs + run] = static_cast<int32_t>(sort.count_of(run));
    }
  }
};

// A block sorts a tile. A lone tile is sorted by every block, each for its share of the rows: the
// padding may be far longer than the slots, and a barrier can order only a block's own writes.
struct SortTiles {
  using Job = TileJob;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const kit::PlanBatch& batch = job.batch;
    const bool lone = job.tiles == 1;
    const int tile = lone ? 0 : block.index();
    const Shares own = lone ? job.pad(block) : Shares{{0, batch.num_rows}, {0, batch.num_blocks}};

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
  // A sum, and the part of it that comes before this thread or tile.
  struct Scan {
    uint32_t before, total;
  };

  template <BlockLike Block>
  static MOER_DEVICE Scan scan_threads(const Block& block, uint32_t value) {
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
    const uint32_t warp_total = block.lane() < block.warps() ? warp_totals[block.lane()] : 0;
    return {before + block.sum(block.lane() < block.warp() ? warp_total : 0),
            block.sum(warp_total)};
  }

  // Each block adds up every tile's counts for itself, which costs less than another launch.
  static MOER_DEVICE Scan scan_tiles(const Job& job, int tile, int run) {
    constexpr int kInFlight = 32;
    Scan slots{};
    MOER_NO_UNROLL
    for (int first = 0; first < job.tiles; first += kInFlight) {
      int32_t counts[kInFlight];
      load_together(job.tile_counts + (first * job.runs + run), job.runs, job.tiles - first,
                    counts);
      unrolled<kInFlight>([&](int i) {
        slots.before += i < tile - first ? counts[i] : 0;
        slots.total += counts[i];
      });
    }
    return slots;
  }

  // Finds where each run starts. A thread takes a run at a time.
  template <BlockLike Block>
  static MOER_DEVICE void lay_out_runs(const Block& block, const Job& job, int tile,
                                       const TileSort<Block>& sort) {
    const auto block_size = static_cast<uint32_t>(job.batch.block_size);
    uint32_t rows_so_far = 0;
    MOER_NO_UNROLL
    for (int first = 0; first < job.runs; first += kMaxThreads) {
      const int run = first + thread_of(block);
      Scan slots{};
      if (run < job.runs) {
        slots = job.tiles == 1 ? Scan{0, sort.count_of(run)} : scan_tiles(job, tile, run);
      }
      const uint32_t own_rows = (slots.total + block_size - 1) / block_size * block_size;
      if (first != 0) block.sync_block();  // the last scan has been read
      const Scan rows = scan_threads(block, own_rows);
      const uint32_t start = rows_so_far + rows.before;
      rows_so_far += rows.total;
      if (run >= job.runs) continue;
      sort.start_run_at(run, start + slots.before);
      if (block.index() == 0) job.store_run(run, slots.total, start, start + own_rows);
    }
  }
};

}  // namespace moe_router::simt
