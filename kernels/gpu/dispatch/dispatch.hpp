// The host's side of plan, permute and combine: their workspace and their launches.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/dispatch/few_slots.hpp"
#include "gpu/dispatch/plan.hpp"
#include "gpu/dispatch/rows.hpp"
#include "gpu/queue.hpp"
#include "moe_router/kit/backend.hpp"
#include "moe_router/kit/batch.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

constexpr kit::Served kDispatchServes{MOER_USE_PLAN | MOER_USE_NUM_EMPTY_BLOCKS | MOER_USE_PERMUTE |
                                      MOER_USE_COMBINE};

// How a plan's slots are cut into tiles.
class Tiling {
 public:
  Tiling(int64_t slots, int64_t num_experts, moer_empty_slots empty_slots)
      : slots_(std::max<int64_t>(slots, 1)),
        runs_(static_cast<int32_t>(num_experts) + (empty_slots == MOER_EMPTY_SLOTS_FIRST ? 1 : 0)) {
  }

  [[nodiscard]] kit::WorkspaceNeed workspace() const {
    return {most_tiles() > 1 ? sizeof(int32_t) * most_tiles() * runs_ : 0, 256};
  }

  // For a launch whose `blocks` share out the padding.
  [[nodiscard]] PlanOutputs outputs(const kit::PlanBatch& batch, int64_t blocks) const {
    return {batch, runs_, static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(runs_))),
            kit::divide_up(batch.num_rows, blocks), kit::divide_up(batch.num_blocks, blocks)};
  }

  [[nodiscard]] int64_t tiles() const { return kit::divide_up(slots_, tile_slots()); }

  [[nodiscard]] TileJob job(const PlanOutputs& outputs, void* workspace, int width) const {
    // As many warps as have room for their counters.
    const int warps = std::min(kMaxThreads / width, (kMaxSharedWords - kWarpTotalWords) / runs_);
    const int64_t segment_slots = kit::round_up(kit::divide_up(tile_slots(), warps), width);
    return {outputs,
            static_cast<int32_t>(tiles()),
            static_cast<uint32_t>(tile_slots()),
            static_cast<uint32_t>(segment_slots),
            static_cast<int32_t>(kit::divide_up(tile_slots(), segment_slots)),
            static_cast<int32_t*>(workspace)};
  }

 private:
  // Each tile writes a count for every run, and reads those of all tiles. So tiles grow with the
  // runs and with their own number, and time and workspace stay within a constant for each slot.
  [[nodiscard]] int64_t most_tiles() const {
    constexpr int64_t kMaxTiles = 256;
    constexpr double kCountsPerSlot = 32;
    const double readable = std::sqrt(kCountsPerSlot * static_cast<double>(slots_) / runs_);
    return std::min({kit::divide_up(slots_, std::max(1024, runs_ / 4)), kMaxTiles,
                     1 + static_cast<int64_t>(readable)});
  }

  [[nodiscard]] int64_t tile_slots() const { return kit::divide_up(slots_, most_tiles()); }

  int64_t slots_;
  int32_t runs_;
};

template <QueueLike Queue>
void plan(const Queue& queue, const moer_plan_args& args) {
  const kit::PlanBatch batch = kit::batch_of(args);
  const Tiling tiling(batch.slots, args.num_experts, args.empty_slots);
  // Each thread pads 8 rows, until the blocks fill a large GPU.
  const int64_t blocks = std::max(
      tiling.tiles(),
      std::min<int64_t>(kit::divide_up(batch.num_rows + batch.num_blocks, 8 * kMaxThreads), 128));
  const PlanOutputs outputs = tiling.outputs(batch, blocks);

  constexpr int kFewSlots = PlanFewSlots::kWarps * Queue::kWidth;
  if (batch.slots <= kFewSlots) {
    const int width = batch.slots == 0 ? 1 : static_cast<int>(batch.width);
    return queue.template launch<PlanFewSlots>(
        {blocks, kFewSlots, PlanFewSlots::kSharedWords},
        {outputs, Divisor::of(width), Divisor::of(batch.block_size)});
  }
  const TileJob job = tiling.job(outputs, args.workspace, Queue::kWidth);
  const int shared_words = kWarpTotalWords + job.segments * job.runs;
  if (job.tiles > 1) queue.template launch<CountTiles>({blocks, kMaxThreads, shared_words}, job);
  queue.template launch<SortTiles>({job.tiles > 1 ? job.tiles : blocks, kMaxThreads, shared_words},
                                   job);
}

// Launches Permute or Combine, which makes the rows of `output` from those of `input`.
template <class Kernel, QueueLike Queue, class Batch>
void launch_on_rows(const Queue& queue, const Batch& batch, const moer_tensor& input,
                    const moer_tensor& output) {
  const Matrix from = matrix_of(input), to = matrix_of(output);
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

}  // namespace moe_router::simt
