// GEMV: a row or two of A times a dense bf16 weight in place, by AVX-512's dot products.
//
// Memory is quickest when it is read in order. Each chunk is its own chain, so a vector holds a
// window of neighbouring chunks, whichever outputs they belong to. With three chunks in a row:
//
//   lane     0  1  2  3  4  5  6  7 ..
//   output   a  a  a  b  b  b  c  c ..
//   chunk    0  1  2  0  1  2  0  1 ..
#pragma once

#include <numeric>

#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

template <int kRows>
class DotGemv {
 public:
  DotGemv(const Weight& weight, const Block& block)
      : weight_(weight),
        block_(block),
        chunks_(weight.k / kChunk),
        pitch_(round_up(chunks_ - std::gcd(chunks_, kLanes) + kLanes, kLanes)) {}

  [[nodiscard]] bool suits() const {
    return chunks_ > 0 && weight_.k % kChunk == 0 && weight_.n_stride == chunks_ * kChunkBytes &&
           weight_.n * chunks_ % kLanes == 0 && pitch_ <= kMaxPitch;
  }

  // `c` is at the weight's output 0.
  HWY_NOINLINE void multiply(float* c, const Weight* next) const {
    for (int row = 0; row < kRows; ++row) stage_row(row);
    const std::byte *window = weight_.data, *end = weight_.row(weight_.n);
    const std::byte* then = next != nullptr ? next->data : window;
    const auto ahead = [&](int64_t bytes) {
      return bytes < end - window ? window + bytes : then + (bytes - (end - window));
    };
    const int64_t step = kMaxPitch / chunks_ * kLanes;
    for (int64_t n = 0; n < weight_.n; n += step) {
      alignas(kCacheLine) Sums sums;
      const int64_t outputs = std::min(step, weight_.n - n);
      for (int64_t done = 0; done < outputs * chunks_; done += kLanes, window += kWindowBytes) {
        __builtin_prefetch(ahead(kPageLead), 0, 2);
        __builtin_prefetch(ahead(kPageLead + kWindowBytes / 2), 0, 2);
        sum_window(window, done, ahead(kWindowLead), sums);
      }
      for (int row = 0; row < kRows; ++row) {
        for (int64_t i = 0; i < outputs; ++i) {
          const float* first = sums[row] + i * chunks_;
          c[row * block_.c_stride + n + i] = std::accumulate(first, first + chunks_, 0.0F);
        }
      }
    }
  }

 private:
  static constexpr int64_t kChunkBytes = bytes_of<Bf16>(kChunk);
  static constexpr int64_t kWindowBytes = kLanes * kChunkBytes;
  // Measured: with a longer lead or window, lines leave L1 before they are used.
  static constexpr int64_t kWindowLead = kWindowBytes + 2048;
  static constexpr int64_t kMaxPitch = kLeastScratchFloats / kRows / (kChunk / 2);

  using Sums = float[kRows][kMaxPitch * kLanes];

  // A is staged as [pair of a chunk][row][chunk]. Its chunks repeat, so that a window may start at
  // any of them.
  void stage_row(int row) const {
    const Bf16* values = block_.a.row<Bf16>(block_.a_rows ? block_.a_rows[row] : row);
    for (int64_t first = 0, chunk = 0; first < pitch_; first += kLanes) {
      const Bf16* lanes[kLanes];
      for (const Bf16*& lane : lanes) {
        lane = values + chunk * kChunk;
        if (++chunk == chunks_) chunk = 0;
      }
      std::byte* to = block_.scratch + (row * pitch_ + first) * sizeof(int32_t);
      for (int k = 0; k < kChunk; k += kStripDepth<Bf16>) {
        Strip<Bf16> strip;
        MOER_UNROLL for (int i = 0; i < kLanes; ++i) strip[i] = load_words(lanes[i] + k);
        transpose(strip);
        MOER_UNROLL for (const Ints& pairs : strip) {
          store_words(swap_halves(pairs), to);
          to += kRows * pitch_ * sizeof(int32_t);
        }
      }
    }
  }

  // The window's chunks follow `done` others, counted from the start of a row.
  MOER_INLINE void sum_window(const std::byte* window, uint32_t done, const std::byte* upcoming,
                              Sums& results) const {
    const std::byte* a = block_.scratch + done % static_cast<uint32_t>(chunks_) * sizeof(int32_t);
    const int64_t pitch_bytes = pitch_ * sizeof(int32_t);
    Floats sums[1][kRows];
    clear(sums);
    MOER_NO_UNROLL for (int64_t at = 0; at < kChunkBytes; at += kCacheLine) {
      MOER_UNROLL for (int i = 0; i < kLanes; ++i) {
        __builtin_prefetch(upcoming + at * kLanes + i * kCacheLine);
      }
      Strip<Bf16> strip;
      MOER_UNROLL for (int i = 0; i < kLanes; ++i) {
        strip[i] = load_words(window + i * kChunkBytes + at);
      }
      transpose(strip);
      MOER_UNROLL for (const Ints& pairs : strip) {
        MOER_UNROLL for (Floats& sum : sums[0]) {
          asm("" : "+r"(a));  // or GCC keeps every pair's address, and spills them
          add_products(load_words(a), swap_halves(pairs), sum);
          a += pitch_bytes;
        }
      }
    }
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      hn::Store(sums[0][row], kFloats, results[row] + done);
    }
  }

  const Weight& weight_;
  const Block& block_;
  int64_t chunks_;  // in a row
  int64_t pitch_;   // of the staged A, in words
};

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
