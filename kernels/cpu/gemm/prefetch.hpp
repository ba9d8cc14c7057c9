// Software prefetching that keeps pace with the arithmetic.
#pragma once

#include <algorithm>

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
      : line_(reinterpret_cast<uintptr_t>(first_piece) + kCacheLine - 1),
        piece_bytes_(round_up(piece_bytes, kBurstBytes)),
        end_(line_ + piece_bytes_),
        stride_bytes_(stride_bytes),
        work_per_burst_(std::max<int64_t>(work_per_piece * kBurstBytes / piece_bytes_, 1)),
        due_(work_per_burst_) {}

  MOER_INLINE void advance(int64_t work) {
    for (due_ -= work; due_ <= 0; due_ += work_per_burst_) {
      for (int64_t byte = 0; byte < kBurstBytes; byte += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run past the end of the matrix
        __builtin_prefetch(reinterpret_cast<const void*>(line_ + byte), 0, 2);
      }
      line_ += kBurstBytes;
      if (line_ != end_) continue;
      end_ += stride_bytes_;
      line_ = end_ - piece_bytes_;
    }
  }

 private:
  static constexpr int64_t kBurstBytes = 2 * kCacheLine;

  uintptr_t line_ = 0;
  int64_t piece_bytes_ = 0;
  uintptr_t end_ = 0;
  int64_t stride_bytes_ = 0;
  int64_t work_per_burst_ = 0;
  int64_t due_ = INT64_MAX;  // the work that is left before the next burst
};

// What the next steps of a GEMM will read. Work is counted in multiply-adds.
struct Upcoming {
  Prefetcher weight, a;
};

}  // namespace moe_router::gemm
