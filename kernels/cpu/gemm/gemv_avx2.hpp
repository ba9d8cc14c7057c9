// GEMV: one row of A times an f32 or bf16 weight in place, on AVX2.
//
// A span is four neighbouring chunks. Each chunk is its own chain, so a vector holds a span of two
// outputs. Four outputs then hide the multiply-add's latency; with a lane per output it takes 16.
//
//   lane     0  1  2  3  4  5  6  7
//   output   a  a  a  a  b  b  b  b
//   chunk    0  1  2  3  0  1  2  3
#pragma once

#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

#if HWY_TARGET == HWY_AVX2
constexpr int kSpanChunks = kLanes / 2;
constexpr int kSpan = kSpanChunks * kChunk;
constexpr int kSpanVectors = 2;  // three are slower where rows are a multiple of 4 KiB apart
constexpr int kSpanOutputs = 2 * kSpanVectors;

// A step takes kLanes inputs of each of a span's chunks.
constexpr int kSpanStep = kSpanChunks * kLanes;

// Widens A, and puts the chunks' values for each input of a step side by side.
inline HWY_NOINLINE void stage_spans(const kit::View& a, int64_t depth, std::byte* staged) {
  with_element(a.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t span = 0; span < depth; span += kSpan) {
      for (int k = 0; k < kChunk; k += kLanes) {
        const Element* from = a.row<const Element>(0) + span + k;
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

// An input of a staged step, in both halves. `transpose` left inputs 4 to 7 in the upper halves.
MOER_INLINE Floats staged_value(const float* step, int k) {
  return hn::LoadDup128(kFloats, step + k % kSpanChunks * kLanes + k / kSpanChunks * kSpanChunks);
}

// A span is read at four places at once, which the hardware's prefetcher can't follow. So the
// spans that come next are fetched from first to last, a step's worth of each row at a time.
template <class Element>
MOER_INLINE void prefetch_step(const Element* line, int64_t stride) {
  MOER_UNROLL for (int row = 0; row < kSpanOutputs; ++row, line += stride) {
    MOER_UNROLL for (int i = 0; i < kSpanStep; i += kCacheLine / sizeof(Element)) {
      __builtin_prefetch(line + i, 0, 2);
    }
    asm("" : "+r"(line));  // or GCC keeps every row's address, and spills them
  }
}

template <class Element>
MOER_INLINE void add_step(const Element* const (&rows)[kSpanOutputs], int64_t k, const float* step,
                          Floats (&sums)[kSpanVectors]) {
  MOER_UNROLL for (int done = 0; done < kLanes; done += kStripDepth<Element>) {
    Strip<Element> strips[kSpanVectors];
    MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
      MOER_UNROLL for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        const int64_t at = k + done + chunk * kChunk;
        strips[v][chunk] = load_blocks([&](int block) { return rows[2 * v + block] + at; });
      }
      transpose(strips[v]);
    }
    MOER_UNROLL for (int i = 0; i < kStripDepth<Element>; ++i) {
      const Floats values = staged_value(step, done + i);
      MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
        sums[v] =
            hn::MulAdd(values, weights_in<Element>(strips[v][i / kPerWord<Element>], i), sums[v]);
        pin(sums[v]);
      }
    }
  }
}

// Adds the first `depth` inputs of kSpanOutputs outputs to C. Outputs past the weight's end
// repeat its last one, and their sums are never used.
template <class Element>
HWY_NOINLINE void multiply_spans(const Weight& weight, const Block& block, float* c, int64_t n,
                                 int64_t depth) {
  const auto row_at = [&](int i) {
    return reinterpret_cast<const Element*>(weight.row(std::min(n + i, weight.n - 1)));
  };
  const Element* rows[kSpanOutputs];
  for (int i = 0; i < kSpanOutputs; ++i) rows[i] = row_at(i);
  const int64_t outputs = std::min<int64_t>(kSpanOutputs, weight.n - n);
  const auto* step = reinterpret_cast<const float*>(block.scratch);
  for (int64_t span = 0; span < depth; span += kSpan) {
    const Element* next = span + kSpan < depth ? rows[0] + span + kSpan : row_at(kSpanOutputs);
    Floats sums[1][kSpanVectors];
    clear(sums);
    MOER_NO_UNROLL for (int64_t k = span; k < span + kChunk; k += kLanes) {
      prefetch_step(next, weight.n_stride / int64_t{sizeof(Element)});
      add_step(rows, k, step, sums[0]);
      next += kSpanStep;
      step += kSpanStep;
    }
    HWY_ALIGN float chunk_sums[kSpanOutputs * kSpanChunks];
    MOER_UNROLL for (int v = 0; v < kSpanVectors; ++v) {
      hn::Store(sums[0][v], kFloats, chunk_sums + v * kLanes);
    }
    for (int64_t i = 0; i < outputs * kSpanChunks; ++i) {
      c[n + i / kSpanChunks] += chunk_sums[i];
    }
  }
}
#endif

// Adds as many of a lone row's first inputs to C as this method can, and says how many.
template <class Element>
int64_t multiply_whole_spans([[maybe_unused]] const Weight& weight,
                             [[maybe_unused]] const Block& block, [[maybe_unused]] float* c) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (std::is_same_v<Element, float> || std::is_same_v<Element, Bf16>) {
    static_assert(kStripWords<Element> == kSpanChunks);
    const int64_t depth = std::min(block.k, kMaxStagedFloats) / kSpan * kSpan;
    stage_spans(block.a, depth, block.scratch);
    for (int64_t n = 0; depth > 0 && n < weight.n; n += kSpanOutputs) {
      multiply_spans<Element>(weight, block, c, n, depth);
    }
    return depth;
  }
#endif
  return 0;
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
