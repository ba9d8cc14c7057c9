// GEMM for a small M and a weight in place. Reading the weight bounds it, so the weight is read
// along its rows, and each transposed strip is multiplied straight from the registers.
#pragma once

#include "cpu/gemm/gemv_avx2.hpp"
#include "cpu/gemm/stage.hpp"
#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// Up to 16 rows of the weight are read side by side: more would outrun the hardware's prefetcher.
constexpr int kStreamVectors = std::min(16 / kLanes, 4);
constexpr int kStreamOutputs = kStreamVectors * kLanes;

// Their sums fill half of the registers. bf16 has half the words to transpose, so tiles, which load
// less for each multiply-add, overtake this kernel sooner.
constexpr int kMostSums = kLanes == 16 || HWY_ARCH_ARM_A64 ? 16 : 8;
template <class Element>
constexpr int kMaxSmallM = std::min(kMostSums / kStreamVectors, 16 / kPerWord<Element>);

// Rows are often a multiple of 4 KiB apart, so the same input of them all would overflow a set of
// the L1 cache. Each vector of outputs thus runs 1 KiB behind the one before, and wraps around:
//
//   step, for f32            0  1  2  3  4
//   chunk of outputs 0..7    0  1  2  3  part
//   chunk of outputs 8..15   3  0  1  2  part
template <class Element>
constexpr int kLagChunks = 1024 / (kChunk * sizeof(Element));

constexpr int64_t chunk_at(int64_t step, int lag, int64_t whole_chunks) {
  if (step >= whole_chunks || lag >= whole_chunks) return step;
  return step < lag ? step - lag + whole_chunks : step - lag;
}

template <int kRows, class Element>
MOER_INLINE void add_strips(const Strip<Element> (&strips)[kStreamVectors],
                            const float* const (&a)[kStreamVectors], int64_t k,
                            Floats (&sums)[kRows][kStreamVectors]) {
  MOER_UNROLL for (int i = 0; i < kStripDepth<Element>; ++i, ++k) {
    MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
      const Floats weights = strip_weights<Element>(strips[v], i);
      MOER_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats value = hn::Set(kFloats, a[v][row * kChunk + k]);
        sums[row][v] = hn::MulAdd(value, weights, sums[row][v]);
        if constexpr (kRows > 1 || kStreamVectors > 1) pin(sums[row][v]);
      }
    }
  }
}

// Adds inputs `first` to `end` of kStreamOutputs outputs to C. A is staged
// as [chunk][row][input].
template <int kRows, class Element>
HWY_NOINLINE void multiply_streams(const Weight& weight, const Block& block, int64_t n,
                                   int64_t first, int64_t end) {
  WeightRows<Element, kStreamOutputs> rows(weight, n);
  const auto* staged = reinterpret_cast<const float*>(block.scratch);
  const int64_t whole_chunks = (end - first) / kChunk;
  const int64_t chunks = divide_up(end - first, kChunk);
  Floats chunk_sums[kMaxStagedFloats / kRows / kChunk][kRows][kStreamVectors];
  for (int64_t step = 0; step < chunks; ++step) {
    int64_t chunk[kStreamVectors];
    const float* a[kStreamVectors];
    MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
      chunk[v] = chunk_at(step, v * kLagChunks<Element>, whole_chunks);
      a[v] = staged + chunk[v] * kRows * kChunk;
    }
    Floats sums[kRows][kStreamVectors];
    clear(sums);
    const int64_t depth = std::min<int64_t>(kChunk, end - first - step * kChunk);
    MOER_NO_UNROLL for (int64_t k = 0; k < depth; k += kStripDepth<Element>) {
      // Lagged rows are quicker with the hardware's prefetcher alone.
      if constexpr (kStreamVectors == 1) {
        // One row of f32 is read so fast that 16 rows crossing into new pages at once would stall.
        constexpr bool kStagger = kRows == 1 && sizeof(Element) == 4;
        prefetch_rows<Element, kLanes, kStagger>(weight, n, first + step * kChunk + k, first, end);
      }
      Strip<Element> strips[kStreamVectors];
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        rows.load(v, first + chunk[v] * kChunk + k, strips[v]);
      }
      add_strips<kRows, Element>(strips, a, k, sums);
    }
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        chunk_sums[chunk[v]][row][v] = sums[row][v];
      }
    }
  }
  for (int row = 0; row < block.m; ++row) {
    for (int v = 0; v < kStreamVectors && n + v * kLanes < block.end_n; ++v) {
      float* c = block.c + row * block.c_stride + n + v * kLanes;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) add_to(c, chunk_sums[chunk][row][v]);
    }
  }
}

// The block has at most kMaxSmallM rows. It is padded with zeros to 1, 2 or a multiple of 4.
template <class Element, int kRows = 1>
void multiply_small_m(const Weight& weight, const Block& block) {
  if constexpr (kRows < kMaxSmallM<Element>) {
    constexpr int kMore = kRows < 4 ? 2 * kRows : kRows + 4;
    if (block.m > kRows) return multiply_small_m<Element, kMore>(weight, block);
  }
  constexpr int64_t kStagedDepth = kMaxStagedFloats / kRows / kChunk * kChunk;
  const int64_t done = kRows == 1 ? multiply_whole_spans<Element>(weight, block) : 0;
  for (int64_t first = done; first < block.k; first += kStagedDepth) {
    const int64_t end = std::min(first + kStagedDepth, block.k);
    auto* staged = reinterpret_cast<float*>(block.scratch);
    for (int64_t chunk = first; chunk < end; chunk += kChunk, staged += kRows * kChunk) {
      stage(block, chunk, std::min<int64_t>(kChunk, end - chunk), staged);
      std::fill(staged + block.m * kChunk, staged + kRows * kChunk, 0.0F);
    }
    for (int64_t n = block.first_n; n < block.end_n; n += kStreamOutputs) {
      multiply_streams<kRows, Element>(weight, block, n, first, end);
    }
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
