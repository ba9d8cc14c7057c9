// Copies a float matrix into a gate's own layout.
#pragma once

#include "gpu/elements.hpp"
#include "gpu/queue.hpp"

namespace moe_router::simt {

// A block takes a row at a time.
struct Repack {
  // `to` has the type of `from`, or f32: nothing is narrowed. What it has beyond `from` becomes 0.
  struct Job {
    Matrix from, to;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    constexpr int kInFlight = 8;
    const int step = threads_of(block);
    const kit::View& from = job.from.view;
    const kit::View& to = job.to.view;
    for (int64_t row = block.index(); row < job.to.rows; row += block.blocks()) {
      MOER_NO_UNROLL
      for (int first = thread_of(block); first < job.to.columns; first += kInFlight * step) {
        uint32_t bits[kInFlight];
        with_elements(from, [&](auto* elements) {
          unrolled<kInFlight>([&](int i) {
            const int column = first + i * step;
            const bool inside = row < job.from.rows && column < job.from.columns;
            bits[i] = inside ? elements[row * from.stride + column] : 0U;
          });
        });
        unrolled<kInFlight>([&](int i) {
          const int column = first + i * step;
          if (column >= job.to.columns) return;
          if (to.dtype == MOER_F32) {
            to.row<float>(row)[column] = widen(from.dtype, bits[i]);
          } else {
            to.row<uint16_t>(row)[column] = static_cast<uint16_t>(bits[i]);
          }
        });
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
