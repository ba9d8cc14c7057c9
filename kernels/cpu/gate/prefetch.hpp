// Software prefetching that keeps pace with the arithmetic.
#pragma once

#include "cpu/gate/packed_weight.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::cpu_gate {

// Brings a piece of each of several rows into L2, spread evenly over some amount of work. The
// hardware prefetcher cannot follow such short pieces, and a burst of prefetches would stall.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first_piece, int64_t piece_bytes, int64_t stride_bytes,
             int64_t work_per_piece)
      // A piece's first line, if it is not aligned, came with the piece to its left.
      : next_(reinterpret_cast<uintptr_t>(first_piece) + kCacheLine - 1),
        piece_bytes_(piece_bytes),
        stride_bytes_(stride_bytes),
        work_per_piece_(work_per_piece) {}

  MOER_INLINE void advance(int64_t work) {
    for (work_ += work; work_ >= work_per_piece_; work_ -= work_per_piece_) {
      for (int64_t byte = 0; byte < piece_bytes_; byte += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run past the end of the matrix
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + byte), 0, 2);
      }
      next_ += stride_bytes_;
    }
  }

 private:
  uintptr_t next_ = 0;
  int64_t piece_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t work_per_piece_ = INT64_MAX;
  int64_t work_ = 0;
};

// What the next steps of a product will read. Work is counted in multiply-adds.
struct Upcoming {
  Prefetcher weight, hidden;
};

}  // namespace moe_router::cpu_gate
