// Software prefetching that keeps pace with the arithmetic.
#pragma once

#include <algorithm>

#include "cpu/gemm/gemm.hpp"

namespace moe_router::gemm {

// Prefetching this far ahead covers the memory's latency.
constexpr int64_t kLeadBytes = 8192;

// One line this far ahead has its page in the TLB before the others are fetched. On Zen 5 with
// pages of 4 KiB, that is worth a fifth of the bandwidth.
constexpr int64_t kPageLead = 32 << 10;
constexpr int64_t kPageBytes = 4096;

// Zen 5's tiles are a tenth quicker where lines go to L1, and Intel's where they stop at L2.
inline bool prefetches_into_l1() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Brings a piece of each of several rows into the cache, spread evenly over some amount of work.
// The hardware prefetcher cannot follow such short pieces, and a long burst would stall.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first_piece, int64_t piece_bytes, int64_t stride_bytes,
             int64_t work_per_piece)
      // A piece's first line, if it is not aligned, came with the piece to its left.
      : line_(reinterpret_cast<uintptr_t>(first_piece) + kCacheLine - 1),
        piece_bytes_(round_up(std::max<int64_t>(piece_bytes, 1), kBurstBytes)),
        end_(line_ + piece_bytes_),
        stride_bytes_(stride_bytes),
        work_per_burst_(std::max<int64_t>(work_per_piece * kBurstBytes / piece_bytes_, 1)),
        due_(work_per_burst_) {}

  MOER_INLINE void advance(int64_t work) {
    for (due_ -= work; due_ <= 0; due_ += work_per_burst_) {
      prefetches_into_l1() ? fetch_burst<3>() : fetch_burst<2>();
      line_ += kBurstBytes;
      if (line_ != end_) continue;
      end_ += stride_bytes_;
      line_ = end_ - piece_bytes_;
    }
  }

 private:
  static constexpr int64_t kBurstBytes = 2 * kCacheLine;

  template <int kLocality>
  MOER_INLINE void fetch_burst() const {
    for (int64_t byte = 0; byte < kBurstBytes; byte += kCacheLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may run past the end of the matrix
      __builtin_prefetch(reinterpret_cast<const void*>(line_ + byte), 0, kLocality);
    }
  }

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

// The chunk at `k` of `outputs` outputs from `n` on, or of all those of a transposed weight.
inline Prefetcher fetching_chunk(const Weight& weight, int64_t n, int64_t outputs, int64_t k,
                                 int64_t work) {
  const int64_t depth = std::min<int64_t>(kChunk, weight.k - k);
  if (weight.k_stride) {
    return {weight.data + k * *weight.k_stride, weight.n * weight.n_stride, *weight.k_stride,
            work / depth};
  }
  return {weight.row(n) + weight.bytes_of(k), weight.bytes_of(depth), weight.n_stride,
          work / std::min(outputs, weight.n - n)};
}

inline Prefetcher fetching_scales(const Weight& weight, int64_t work) {
  const Scales& scales = weight.scales;
  if (!scales.grid) return {};
  const int64_t size = kit::size_of(scales.grid.dtype), stride = scales.grid.output_stride * size;
  const int64_t rows = divide_up(weight.n, scales.block_n), bytes = scales.columns * size;
  const auto* first =
      static_cast<const std::byte*>(scales.grid.data) + scales.first_n / scales.block_n * stride;
  if (stride == bytes) return {first, rows * bytes, 0, work};
  return {first, bytes, stride, work / rows};
}

}  // namespace moe_router::gemm
