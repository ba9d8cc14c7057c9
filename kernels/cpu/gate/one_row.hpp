// One row of hidden states times an f32 or bf16 weight in place, on AVX2.
//
// A span is four neighbouring chunks. Each chunk is its own chain, so a vector holds a span of two
// experts. Four experts then hide the multiply-add's latency; with a lane per expert it takes 16.
//
//   lane     0  1  2  3  4  5  6  7
//   expert   a  a  a  a  b  b  b  b
//   chunk    0  1  2  3  0  1  2  3
#pragma once

#include "cpu/gate/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {

#if HWY_TARGET == HWY_AVX2
constexpr int kSpanChunks = kLanes / 2;
constexpr int kSpan = kSpanChunks * kChunk;
constexpr int kSpanVectors = 2;  // three are slower where rows are a multiple of 4 KiB apart
constexpr int kSpanExperts = 2 * kSpanVectors;

// A step takes kLanes columns of each of a span's chunks.
constexpr int kSpanStep = kSpanChunks * kLanes;

// Widens the hidden states, and puts the chunks' values for each column of a step side by side.
inline HWY_NOINLINE void stage_spans(const kit::View& hidden, int64_t columns, std::byte* staged) {
  with_element(hidden.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t span = 0; span < columns; span += kSpan) {
      for (int column = 0; column < kChunk; column += kLanes) {
        const Element* from = hidden.row<const Element>(0) + span + column;
        Ints step[kSpanChunks];
        MOER_UNROLL for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
          step[chunk] = hn::BitCast(kInts, load_floats(from + chunk * kChunk));
        }
        transpose(step);
        MOER_UNROLL for (const Ints& words : step) {
          store_words(words, staged);
          staged += sizeof(Ints);
        }
      }
    }
  });
}

// A column of a staged step, in both halves. `transpose` left columns 4 to 7 in the upper halves.
MOER_INLINE Floats staged_column(const float* step, int column) {
  return hn::LoadDup128(kFloats,
                        step + column % kSpanChunks * kLanes + column / kSpanChunks * kSpanChunks);
}

// A span is read at four places at once, which the hardware's prefetcher can't follow. So the
// spans that come next are fetched from first to last, a step's worth of each row at a time.
template <class Element>
MOER_INLINE void prefetch_step(const Element* line, int64_t stride) {
  MOER_UNROLL for (int row = 0; row < kSpanExperts; ++row, line += stride) {
    MOER_UNROLL for (int i = 0; i < kSpanStep; i += kCacheLine / sizeof(Element)) {
      __builtin_prefetch(line + i, 0, 2);
    }
    asm("" : "+r"(line));  // or GCC keeps every row's address, and spills them
  }
}

template <class Element>
MOER_INLINE void add_step(const Element* const (&rows)[kSpanExperts], int64_t column,
                          const float* step, Floats (&sums)[kSpanVectors]) {
  MOER_UNROLL for (int done = 0; done < kLanes; done += kStripColumns<Element>) {
    Strip<Element> strips[kSpanVectors];
    MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
      MOER_UNROLL for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        const int64_t at = column + done + chunk * kChunk;
        strips[v][chunk] = load_words(rows[2 * v] + at, rows[2 * v + 1] + at);
      }
      transpose(strips[v]);
    }
    MOER_UNROLL for (int i = 0; i < kStripColumns<Element>; ++i) {
      const Floats values = staged_column(step, done + i);
      MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
        sums[v] = hn::MulAdd(values, strip_column<Element>(strips[v], i), sums[v]);
        pin(sums[v]);
      }
    }
  }
}

// Adds the first `columns` of kSpanExperts experts to the logits. Experts past the block's end
// repeat its last one, and their sums are never used.
template <class Element>
HWY_NOINLINE void multiply_spans(const kit::View& weight, const Block& block, int64_t expert,
                                 int64_t columns) {
  const auto row_of = [&](int i) {
    return weight.row<const Element>(std::min(expert + i, block.end_expert - 1));
  };
  const Element* rows[kSpanExperts];
  for (int i = 0; i < kSpanExperts; ++i) rows[i] = row_of(i);
  const int64_t experts = std::min<int64_t>(kSpanExperts, block.end_expert - expert);
  const auto* step = reinterpret_cast<const float*>(block.scratch);
  for (int64_t span = 0; span < columns; span += kSpan) {
    const Element* next = span + kSpan < columns ? rows[0] + span + kSpan : row_of(kSpanExperts);
    Floats sums[1][kSpanVectors];
    clear(sums);
    MOER_NO_UNROLL for (int64_t column = span; column < span + kChunk; column += kLanes) {
      prefetch_step(next, weight.stride);
      add_step(rows, column, step, sums[0]);
      next += kSpanStep;
      step += kSpanStep;
    }
    HWY_ALIGN float chunk_sums[kSpanExperts * kSpanChunks];
    MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
      hn::Store(sums[0][v], kFloats, chunk_sums + v * kLanes);
    }
    for (int64_t i = 0; i < experts * kSpanChunks; ++i) {
      block.logits[expert + i / kSpanChunks] += chunk_sums[i];
    }
  }
}
#endif

// Adds as many of a lone row's first columns to its logits as this method can, and says how many.
template <class Element>
int64_t multiply_whole_spans([[maybe_unused]] const kit::View& weight,
                             [[maybe_unused]] const Block& block) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (!std::is_same_v<Element, F16>) {
    static_assert(kStripWords<Element> == kSpanChunks);
    const int64_t columns = std::min(block.hidden_size, kMaxStagedFloats) / kSpan * kSpan;
    stage_spans(block.hidden, columns, block.scratch);
    for (int64_t expert = block.first_expert; columns > 0 && expert < block.end_expert;
         expert += kSpanExperts) {
      multiply_spans<Element>(weight, block, expert, columns);
    }
    return columns;
  }
#endif
  return 0;
}

}  // namespace moe_router::cpu_gate::MOER_ISA
HWY_AFTER_NAMESPACE();
