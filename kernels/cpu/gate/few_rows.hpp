// A few rows times a weight in place. Reading the weight bounds this product, so it is read along
// its rows, and each transposed strip is multiplied straight from the registers.
#pragma once

#include "cpu/gate/one_row.hpp"
#include "cpu/gate/stage.hpp"
#include "cpu/gate/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {

// Up to 16 rows of the weight are read side by side: more would outrun the hardware's prefetcher.
constexpr int kStreamVectors = std::min(16 / kLanes, 4);
constexpr int kStreamExperts = kStreamVectors * kLanes;

// Their sums fill half of the registers. bf16 has half the words to transpose, so tiles, which load
// less for each multiply-add, overtake this product sooner.
constexpr int kMostSums = kLanes == 16 || HWY_ARCH_ARM_A64 ? 16 : 8;
template <class Element>
constexpr int kMaxFewRows = std::min(kMostSums / kStreamVectors, 16 / kColumnsPerWord<Element>);

// Rows are often a multiple of 4 KiB apart, so one column of them all would overflow a set of the
// L1 cache. Each vector of experts thus runs 1 KiB behind the one before, and wraps around:
//
//   step, for f32            0  1  2  3  4
//   chunk of experts 0..7    0  1  2  3  part
//   chunk of experts 8..15   3  0  1  2  part
template <class Element>
constexpr int kLagChunks = 1024 / (kChunk * sizeof(Element));

constexpr int64_t chunk_at(int64_t step, int lag, int64_t whole_chunks) {
  if (step >= whole_chunks || lag >= whole_chunks) return step;
  return step < lag ? step - lag + whole_chunks : step - lag;
}

template <int kRows, class Element>
MOER_INLINE void add_strips(const Strip<Element> (&strips)[kStreamVectors],
                            const float* const (&hidden)[kStreamVectors], int64_t column,
                            Floats (&sums)[kRows][kStreamVectors]) {
  MOER_UNROLL for (int i = 0; i < kStripColumns<Element>; ++i, ++column) {
    MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
      const Floats weights = strip_column<Element>(strips[v], i);
      MOER_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats value = hn::Set(kFloats, hidden[v][row * kChunk + column]);
        sums[row][v] = hn::MulAdd(value, weights, sums[row][v]);
        if constexpr (kRows > 1 || kStreamVectors > 1) pin(sums[row][v]);
      }
    }
  }
}

// Adds columns `first` to `end` of kStreamExperts experts to the logits. The hidden states are
// staged as [chunk][row][column].
template <int kRows, class Element>
HWY_NOINLINE void multiply_streams(const kit::View& weight, const Block& block, int64_t expert,
                                   int64_t first, int64_t end) {
  ExpertRows<Element, kStreamExperts> rows(weight, block, expert);
  const auto* staged = reinterpret_cast<const float*>(block.scratch);
  const int64_t whole_chunks = (end - first) / kChunk;
  const int64_t chunks = divide_up(end - first, kChunk);
  Floats chunk_sums[kMaxStagedFloats / kRows / kChunk][kRows][kStreamVectors];
  for (int64_t step = 0; step < chunks; ++step) {
    int64_t chunk[kStreamVectors];
    const float* hidden[kStreamVectors];
    MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
      chunk[v] = chunk_at(step, v * kLagChunks<Element>, whole_chunks);
      hidden[v] = staged + chunk[v] * kRows * kChunk;
    }
    Floats sums[kRows][kStreamVectors];
    clear(sums);
    const int64_t columns = std::min<int64_t>(kChunk, end - first - step * kChunk);
    MOER_NO_UNROLL for (int64_t column = 0; column < columns; column += kStripColumns<Element>) {
      // Lagged rows are quicker with the hardware's prefetcher alone.
      if constexpr (kStreamVectors == 1) {
        // One row of f32 is read so fast that 16 rows crossing into new pages at once would stall.
        constexpr bool kStagger = kRows == 1 && sizeof(Element) == 4;
        prefetch_rows<Element, kLanes, kStagger>(weight, expert, first + step * kChunk + column,
                                                 first, end);
      }
      Strip<Element> strips[kStreamVectors];
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        rows.load(v, first + chunk[v] * kChunk + column, strips[v]);
      }
      add_strips<kRows, Element>(strips, hidden, column, sums);
    }
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        chunk_sums[chunk[v]][row][v] = sums[row][v];
      }
    }
  }
  for (int row = 0; row < block.rows; ++row) {
    for (int v = 0; v < kStreamVectors && expert + v * kLanes < block.end_expert; ++v) {
      float* logits = block.logits + row * block.stride + expert + v * kLanes;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) add_to(logits, chunk_sums[chunk][row][v]);
    }
  }
}

// The block has at most kMaxFewRows rows. It is padded with zeros to 1, 2 or a multiple of 4.
template <class Element, int kRows = 1>
void multiply_few_rows(const kit::View& weight, const Block& block) {
  if constexpr (kRows < kMaxFewRows<Element>) {
    constexpr int kMore = kRows < 4 ? 2 * kRows : kRows + 4;
    if (block.rows > kRows) return multiply_few_rows<Element, kMore>(weight, block);
  }
  constexpr int64_t kStagedColumns = kMaxStagedFloats / kRows / kChunk * kChunk;
  const int64_t done = kRows == 1 ? multiply_whole_spans<Element>(weight, block) : 0;
  for (int64_t first = done; first < block.hidden_size; first += kStagedColumns) {
    const int64_t end = std::min(first + kStagedColumns, block.hidden_size);
    auto* staged = reinterpret_cast<float*>(block.scratch);
    for (int64_t chunk = first; chunk < end; chunk += kChunk, staged += kRows * kChunk) {
      stage(block.hidden, block.rows, chunk, std::min<int64_t>(kChunk, end - chunk), staged);
      std::fill(staged + block.rows * kChunk, staged + kRows * kChunk, 0.0F);
    }
    for (int64_t expert = block.first_expert; expert < block.end_expert; expert += kStreamExperts) {
      multiply_streams<kRows, Element>(weight, block, expert, first, end);
    }
  }
}

}  // namespace moe_router::cpu_gate::MOER_ISA
HWY_AFTER_NAMESPACE();
