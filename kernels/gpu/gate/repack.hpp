// Copies a float matrix into a gate's own layout.
#pragma once

#include <algorithm>

#include "gpu/queue.hpp"
#include "moe_router/kit/sizes.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::simt {

struct Matrix {
  kit::View view;
  int64_t rows, columns;
};

// A vector counts as one column.
inline Matrix matrix_of(const moer_tensor& tensor) {
  return {kit::view_of(&tensor), tensor.shape[0], tensor.rank == 2 ? tensor.shape[1] : 1};
}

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
  const auto threads = std::min<int64_t>(kit::round_up(to.columns, Queue::kWidth), kMaxThreads);
  queue.template launch<Repack>(
      {std::min(to.rows, Queue::kMaxBlocks), static_cast<int>(threads), 0}, {from, to});
}

}  // namespace moe_router::simt
