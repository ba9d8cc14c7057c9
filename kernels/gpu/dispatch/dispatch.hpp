// The host's side of plan, permute and combine: their workspace and their launches.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/dispatch/plan.hpp"
#include "gpu/dispatch/rows.hpp"
#include "gpu/queue.hpp"
#include "moe_router/kit/backend.hpp"
#include "moe_router/kit/batch.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

constexpr kit::Served kDispatchServes{MOER_USE_PLAN | MOER_USE_PERMUTE | MOER_USE_COMBINE};

// How a plan's slots are cut into tiles.
class Tiling {
 public:
  Tiling(int64_t slots, int64_t num_experts, moer_empty_slots empty_slots)
      : slots_(slots),
        runs_(static_cast<int32_t>(num_experts) + (empty_slots == MOER_EMPTY_SLOTS_FIRST ? 1 : 0)) {
  }

  [[nodiscard]] kit::WorkspaceNeed workspace() const {
    const int64_t tiles = std::min(kit::divide_up(slots_, least_tile_slots()), kMaxTiles);
    return {tiles > 1 ? sizeof(int32_t) * (tiles + 1) * runs_ : 0, 256};
  }

  [[nodiscard]] PlanJob job(const moer_plan_args& args, int width) const {
    const int64_t slots = std::max<int64_t>(slots_, 1);
    const int64_t tile_slots =
        std::min(slots, std::max(least_tile_slots(), kit::divide_up(slots, kMaxTiles)));
    // As many warps as have room for their counters.
    const int warps = std::min(kMaxThreads / width, (kMaxSharedWords - kWarpTotalWords) / runs_);
    const int64_t segment_slots = kit::round_up(kit::divide_up(tile_slots, warps), width);
    return {kit::batch_of(args),
            runs_,
            static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(runs_))),
            static_cast<int32_t>(kit::divide_up(slots, tile_slots)),
            static_cast<uint32_t>(tile_slots),
            static_cast<uint32_t>(segment_slots),
            static_cast<int32_t>(kit::divide_up(tile_slots, segment_slots)),
            static_cast<int32_t*>(args.workspace)};
  }

 private:
  // One thread scans a run's counts, so there must be few.
  static constexpr int64_t kMaxTiles = 256;

  // Each tile has a count for every run, so tiles grow with the runs: time and workspace then stay
  // within a constant for each slot.
  [[nodiscard]] int64_t least_tile_slots() const { return std::max(1024, runs_ / 4); }

  int64_t slots_;
  int32_t runs_;
};

template <QueueLike Queue>
void plan(const Queue& queue, const moer_plan_args& args) {
  const Tiling tiling(args.ids->shape[0] * args.ids->shape[1], args.num_experts, args.empty_slots);
  const PlanJob job = tiling.job(args, Queue::kWidth);
  const int shared_words = kWarpTotalWords + job.segments * job.runs;
  // Each thread pads 16 rows, until the blocks fill a large GPU.
  const int64_t padding_blocks = std::clamp<int64_t>(
      kit::divide_up(job.batch.num_rows + job.batch.num_blocks, 16 * kMaxThreads), 1, 128);
  if (job.tiles == 1) {
    queue.template launch<SortTiles>({padding_blocks, kMaxThreads, shared_words}, job);
    return;
  }
  queue.template launch<CountTiles>(
      {std::max<int64_t>(job.tiles, padding_blocks), kMaxThreads, shared_words}, job);
  queue.template launch<ScanTiles>({kit::divide_up(job.runs, 64), 64, 0}, job);
  queue.template launch<SortTiles>({job.tiles, kMaxThreads, shared_words}, job);
}

// Launches Permute or Combine, which makes the rows of `to` from those of `from`.
template <class Kernel, QueueLike Queue, class Batch>
void launch_on_rows(const Queue& queue, const Batch& batch, const Matrix& from, const Matrix& to) {
  constexpr int kWarps = 4;
  const bool vectorized = from.has_vector_rows() && to.has_vector_rows();
  const int64_t units =
      vectorized ? to.columns * kit::size_of(to.view.dtype) / kVectorBytes : to.columns;
  const int64_t per_row = kit::divide_up(units, Kernel::kUnitsPerLane * Queue::kWidth);
  const Pieces pieces{to.rows * per_row, per_row, units, vectorized};
  if (pieces.count == 0) return;
  const int64_t blocks = std::min(kit::divide_up(pieces.count, kWarps), Queue::kMaxBlocks);
  queue.template launch<Kernel>({blocks, kWarps * Queue::kWidth, 0}, {batch, pieces});
}

template <QueueLike Queue>
void permute(const Queue& queue, const moer_permute_args& args) {
  launch_on_rows<Permute>(queue, kit::batch_of(args), matrix_of(*args.hidden_states),
                          matrix_of(*args.rows));
}

template <QueueLike Queue>
void combine(const Queue& queue, const moer_combine_args& args) {
  launch_on_rows<Combine>(queue, kit::batch_of(args), matrix_of(*args.expert_outputs),
                          matrix_of(*args.output));
}

}  // namespace moe_router::simt
