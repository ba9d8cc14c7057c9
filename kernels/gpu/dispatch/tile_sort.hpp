// A block's part in a plan: a stable counting sort of one tile of consecutive slots.
//
//   slots     | tile 0                     | tile 1                     | ...    a block each
//             | warp 0 | warp 1 | ...      |                                     a segment each
//
//   counters    run 0   run 1   ...        in shared memory
//   warp 0        2       0                First each warp counts its segment. Then a scan, down
//   warp 1        1       3                each column and on to the next, turns the counts into
//    ...                                   the row of each warp's first slot in each run.
//
// A warp takes its slots in order, a lane each, and ranks equal runs by votes. No step is atomic,
// so the order never varies, and a run that takes every slot costs no more than any other.
#pragma once

#include "gpu/dispatch/outputs.hpp"

namespace moe_router::simt {

struct TileJob : PlanOutputs {
  int32_t tiles;
  uint32_t tile_slots;
  uint32_t segment_slots;
  int32_t segments;      // of a tile; the other warps only help with the scan
  int32_t* tile_counts;  // the workspace, with several tiles: by tile and run
};

template <BlockLike Block>
class TileSort {
 public:
  MOER_DEVICE TileSort(const Block& block, const TileJob& job, int tile, uint32_t* counters)
      : block_(block),
        job_(job),
        counters_(counters),
        begin_(tile * job.tile_slots + block.warp() * job.segment_slots),
        end_(smaller(begin_ + job.segment_slots,
                     smaller<uint32_t>((tile + 1) * job.tile_slots, job.batch.slots))) {}

  // Ends with a barrier.
  MOER_DEVICE void count() {
    if (block_.warp() < job_.segments) {
      MOER_UNROLL_4
      for (int run = block_.lane(); run < job_.runs; run += kWidth) counter(block_.warp(), run) = 0;
      each_slot(false, [](uint32_t /*slot*/, int32_t /*run*/, uint32_t /*row*/) {});
    }
    block_.sync_block();
  }

  [[nodiscard]] MOER_DEVICE uint32_t count_of(int run) const {
    uint32_t count = 0;
    MOER_UNROLL_4
    for (int segment = 0; segment < job_.segments; ++segment) count += counter(segment, run);
    return count;
  }

  // One thread says, for each run, which row the tile's first slot in it gets.
  MOER_DEVICE void start_run_at(int run, uint32_t row) const {
    MOER_UNROLL_4
    for (int segment = 0; segment < job_.segments; ++segment) {
      const uint32_t count = counter(segment, run);
      counter(segment, run) = row;
      row += count;
    }
  }

  // Starts with a barrier. Calls store(slot, run, row) for each slot; kNoRun has no row.
  template <class Store>
  MOER_DEVICE void scatter(Store store) {
    block_.sync_block();
    if (block_.warp() < job_.segments) each_slot(job_.segment_slots <= kInFlight * kWidth, store);
  }

 private:
  static constexpr int kWidth = Block::kWidth;
  static constexpr int kInFlight = 4;

  [[nodiscard]] MOER_DEVICE uint32_t& counter(int segment, int run) const {
    return counters_[segment * job_.runs + run];
  }

  // Counts the warp's slots in order, and calls step(slot, run, the counter before that slot).
  template <class Step>
  MOER_DEVICE void each_slot(bool still_loaded, Step step) {
    MOER_NO_UNROLL
    for (uint32_t first = begin_; first < end_; first += kInFlight * kWidth) {
      if (!still_loaded) {
        load_runs(first);
        find_peers();
      }
      unrolled<kInFlight>([&](int j) {
        if (first + j * kWidth >= end_) return;
        const int rank = rank_among(block_, peers_[j]);
        block_.sync_warp();
        const uint32_t before = runs_[j] == kNoRun ? 0 : counter(block_.warp(), runs_[j]);
        block_.sync_warp();
        if (runs_[j] != kNoRun && rank == 0) {
          counter(block_.warp(), runs_[j]) = before + count_bits(peers_[j]);
        }
        if (slot_at(first, j) < end_) step(slot_at(first, j), runs_[j], before + rank);
      });
    }
  }

  [[nodiscard]] MOER_DEVICE uint32_t slot_at(uint32_t first, int j) const {
    return first + j * kWidth + block_.lane();
  }

  template <class Id>
  MOER_DEVICE void load_ids(uint32_t first, int64_t (&ids)[kInFlight]) const {
    const auto width = static_cast<uint32_t>(job_.batch.width);
    unrolled<kInFlight>([&](int j) {
      const uint32_t slot = smaller(slot_at(first, j), end_ - 1);
      ids[j] = job_.batch.ids.template row<Id>(slot / width)[slot % width];
    });
  }

  MOER_DEVICE void load_runs(uint32_t first) {
    const kit::PlanBatch& batch = job_.batch;
    int64_t ids[kInFlight];
    batch.ids.dtype == MOER_I32 ? load_ids<int32_t>(first, ids) : load_ids<int64_t>(first, ids);
    unrolled<kInFlight>([&](int j) {
      const int32_t run = job_.run_of(ids[j]);
      runs_[j] = slot_at(first, j) < end_ ? run : kNoRun;
    });
  }

  // The lanes with the same run, as CUDA's match_any gives them, by a vote on each bit.
  MOER_DEVICE void find_peers() {
    unrolled<kInFlight>([&](int j) { peers_[j] = block_.ballot(true); });
    MOER_NO_UNROLL
    for (int bit = 0; bit < job_.run_bits; ++bit) {
      unrolled<kInFlight>([&](int j) {
        const bool set = ((runs_[j] + 1) >> bit & 1) != 0;
        const uint32_t votes = block_.ballot(set);
        peers_[j] &= set ? votes : ~votes;
      });
    }
  }

  const Block& block_;
  const TileJob& job_;
  uint32_t* counters_;
  uint32_t begin_, end_;  // the warp's segment
  int32_t runs_[kInFlight] = {};
  uint32_t peers_[kInFlight] = {};
};

}  // namespace moe_router::simt
