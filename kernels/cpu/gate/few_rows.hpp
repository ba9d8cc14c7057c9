// A few rows times a weight in place. Reading the weight bounds this product, so it is read along
// its rows, and each transposed square is multiplied straight from the registers.
#pragma once

#include "cpu/gate/stage.hpp"
#include "cpu/gate/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {

// Up to 16 rows of the weight are read side by side. More would overflow a set of the L1 cache.
constexpr int kStreamVectors = std::min(16 / kLanes, 4);
constexpr int kStreamExperts = kStreamVectors * kLanes;

// Their sums fill half of the registers. bf16 has half the words to transpose, so tiles, which load
// less for each multiply-add, overtake this product sooner.
constexpr int kMostSums = kLanes == 16 || HWY_ARCH_ARM_A64 ? 16 : 8;
template <class Element>
constexpr int kMaxFewRows = std::min(kMostSums / kStreamVectors, 16 / kColumnsPerWord<Element>);

template <int kRows, class Element>
MOER_INLINE void add_squares(const Square (&squares)[kStreamVectors], const float* hidden,
                             Floats (&sums)[kRows][kStreamVectors]) {
  MOER_UNROLL for (int word = 0; word < kLanes; ++word) {
    MOER_UNROLL for (int second = 0; second < kColumnsPerWord<Element>; ++second, ++hidden) {
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        const Floats weights = std::is_same_v<Element, Bf16>
                                   ? widen_half(squares[v][word], second)
                                   : hn::BitCast(kFloats, squares[v][word]);
        MOER_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row][v] = hn::MulAdd(hn::Set(kFloats, hidden[row * kChunk]), weights, sums[row][v]);
          if constexpr (kRows > 1) pin(sums[row][v]);
        }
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
  // One row of f32 is read so fast that 16 rows crossing into new pages at once would stall it.
  constexpr bool kStagger = kRows == 1 && sizeof(Element) == 4 && kLanes == 16;
  for (int64_t chunk = first; chunk < end; chunk += kChunk, staged += kRows * kChunk) {
    Floats sums[kRows][kStreamVectors];
    clear(sums);
    const int64_t chunk_end = std::min(chunk + kChunk, end);
    MOER_NO_UNROLL for (int64_t column = chunk; column < chunk_end;
                        column += kSquareColumns<Element>) {
      prefetch_rows<Element, kStreamExperts, kStagger>(weight, expert, column, first, end);
      Square squares[kStreamVectors];
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) rows.load(v, column, squares[v]);
      add_squares<kRows, Element>(squares, staged + (column - chunk), sums);
    }
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      MOER_UNROLL for (int v = 0; v < kStreamVectors; ++v) {
        if (row < block.rows && expert + v * kLanes < block.end_expert) {
          add_to(block.logits + row * block.stride + expert + v * kLanes, sums[row][v]);
        }
      }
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
  for (int64_t first = 0; first < block.hidden_size; first += kStagedColumns) {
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
