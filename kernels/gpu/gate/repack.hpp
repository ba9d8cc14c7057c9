// Copies a float matrix into a gate's own layout.
#pragma once

#include "gpu/queue.hpp"
#include "gpu/vectors.hpp"

namespace moe_router::simt {

// A block takes a row at a time.
struct Repack {
  // `to` has the type of `from`, or f32: nothing is narrowed. What it has beyond `from` becomes 0.
  struct Job {
    Matrix from, to;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const kit::View& from = job.from.view;
    const kit::View& to = job.to.view;
    for (int64_t row = block.index(); row < job.to.rows; row += block.blocks()) {
      MOER_UNROLL_4
      for (int column = thread_of(block); column < job.to.columns; column += threads_of(block)) {
        const bool inside = row < job.from.rows && column < job.from.columns;
        if (to.dtype == MOER_F32) {
          to.row<float>(row)[column] = inside ? from.number(row, column) : 0.0F;
        } else {
          to.row<uint16_t>(row)[column] = inside ? from.row<uint16_t>(row)[column] : uint16_t{0};
        }
      }
    }
  }
};

template <QueueLike Queue>
void repack(const Queue& queue, const Matrix& from, const Matrix& to) {
  const Grid grid{std::min(to.rows, Queue::kMaxBlocks), threads_for<Queue>(to.columns), 0};
  queue.template launch<Repack>(grid, {from, to});
}

}  // namespace moe_router::simt
