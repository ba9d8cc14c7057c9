// Software prefetching that keeps pace with the arithmetic.
#pragma once

#include "cpu/gemm/packed_weight.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::gemm {

// Brings a piece of each of several rows into L2, spread evenly over some amount of work. The
// hardware prefetcher cannot follow such short pieces, and a long burst would stall.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first_piece, int64_t piece_bytes, int64_t stride_bytes,
             int64_t work_per_piece)
      // A piece's first line, if it is not aligned, came with the piece to its left.
      : piece_(reinterpret_cast<uintptr_t>(first_piece) + kCacheLine - 1),
        piece_bytes_(piece_bytes),
        stride_bytes_(stride_bytes),
        work_per_burst_(work_per_piece * kBurstBytes / piece_bytes) {}

  MOER_INLINE void advance(int64_t work) {
    for (work_ += work; work_ >= work_per_burst_; work_ -= work_per_burst_) {
      for (const int64_t end = byte_ + kBurstBytes; byte_ < end; byte_ += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run past the end of the matrix
        __builtin_prefetch(reinterpret_cast<const void*>(piece_ + byte_), 0, 2);
      }
      if (byte_ < piece_bytes_) continue;
      piece_ += stride_bytes_;
      byte_ = 0;
    }
  }

 private:
  static constexpr int64_t kBurstBytes = 2 * kCacheLine;

  uintptr_t piece_ = 0;
  int64_t byte_ = 0;
  int64_t piece_bytes_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t work_per_burst_ = INT64_MAX;
  int64_t work_ = 0;
};

// What the next steps of a GEMM will read. Work is counted in multiply-adds.
struct Upcoming {
  Prefetcher weight, a;
};

}  // namespace moe_router::gemm
