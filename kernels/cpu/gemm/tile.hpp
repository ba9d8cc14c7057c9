// The innermost loops: a tile of C, summed in registers over one chunk of a panel.
#pragma once

#include <algorithm>

#include "cpu/gemm/gemm.hpp"
#include "cpu/gemm/prefetch.hpp"
#include "cpu/lanes.hpp"

#define MOER_UNROLL _Pragma("GCC unroll 16")
#define MOER_NO_UNROLL _Pragma("GCC unroll 1")

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

using namespace simd::MOER_ISA;

// Two vectors of sums per row fill three quarters of the registers.
constexpr int kTileRows = kLanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;

// Independent sums that keep two multiply-add units with a latency of four busy.
constexpr int kChains = 8;
constexpr int kMaxVectors = std::min<int>(kChains, kMaxPanelWidth / kLanes);

// A tile prefetches once in this many inputs.
constexpr int kStepDepth = 8;

// AVX2's tile has too little work in one pair of inputs to hide the loop.
constexpr bool kUnrollsSteps = kTarget == HWY_AVX2;

// Prefetch distance for a single row of 16-bit weights: their widening fills the reorder buffer, so
// few loads are in flight. Measured: half and twice this are a little slower.
constexpr int kRowPrefetchBytes = 1024;

// A tile's operands. A is widened to f32 into `staged`, in lines of one chunk each.
template <class Element>
struct Operands {
  const float* staged;
  int64_t depth;          // in a line; a multiple of kDepthMultiple
  const Element* weight;  // in a panel, at the first input and the first output
  int64_t width;
  float* c;
  int64_t stride;
  Upcoming* upcoming;

  void skip_outputs(int64_t outputs) {
    weight += std::is_same_v<Element, Bf16> ? 2 * outputs : outputs;
    c += outputs;
  }
};

// The first or the second of the two bf16 numbers in each lane.
MOER_INLINE Floats widen_half(Ints pairs, int second) {
  return hn::BitCast(kFloats,
                     second ? hn::And(pairs, hn::Set(kInts, -0x10000)) : hn::ShiftLeft<16>(pairs));
}

// One vector of weights from the first or second of two neighbouring inputs.
template <class Element>
MOER_INLINE Floats load_weights(const Element* pair, int64_t width, int second, int vector) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    return widen_half(hn::Load(kInts, reinterpret_cast<const int32_t*>(pair) + vector * kLanes),
                      second);
  } else {
    return load_floats(pair + second * width + vector * kLanes);
  }
}

// A compiler barrier that pins a vector to a register here. Without it GCC reorders a tile until it
// spills, reloads the weights for each row, and copies sums between registers.
MOER_INLINE void pin([[maybe_unused]] Floats& vector) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+v"(vector.raw));
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+w"(vector.raw));
#endif
}

template <int kLines, int kVectors>
MOER_INLINE void clear(Floats (&sums)[kLines][kVectors]) {
  MOER_UNROLL for (auto& line : sums) {
    MOER_UNROLL for (Floats& sum : line) sum = hn::Zero(kFloats);
  }
}

MOER_INLINE void add_to(float* c, Floats sum) {
  hn::StoreU(hn::Add(hn::LoadU(kFloats, c), sum), kFloats, c);
}

// Adds two neighbouring inputs to a tile's sums.
template <bool kOneRow, int kLines, int kVectors, class Element>
MOER_INLINE void add_pair(const float* a, const Element* pair, int64_t width,
                          Floats (&sums)[kLines][kVectors]) {
  MOER_UNROLL for (int second = 0; second < 2; ++second) {
    // Forces a second load of each bf16 pair: no register is free to keep it.
    if constexpr (!kOneRow && kLines > 2) asm volatile("" : "+r"(pair));
    Floats weights[kVectors];
    MOER_UNROLL for (int line = 0; line < kLines; ++line) {
      Floats value = hn::Set(kFloats, a[line * kChunk + second]);
      MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (kOneRow || line == 0) {
          weights[v] = load_weights(pair + line * kChunk * width, width, second, v);
          if constexpr (!kOneRow) pin(weights[v]);
        }
        sums[line][v] = hn::MulAdd(value, weights[v], sums[line][v]);
        pin(sums[line][v]);
        if (line + 1 == kLines && (!kOneRow || sizeof(Element) == 2)) pin(weights[v]);
      }
      pin(value);
    }
  }
  constexpr int kPairBytes = 2 * kVectors * kLanes * sizeof(Element);
  if constexpr (kOneRow && sizeof(Element) == 2 && kPairBytes >= kCacheLine) {
    MOER_UNROLL for (int line = 0; line < kLines; ++line) {
      const auto* ahead = reinterpret_cast<const std::byte*>(pair + line * kChunk * width);
      MOER_UNROLL for (int byte = 0; byte < kPairBytes; byte += kCacheLine) {
        __builtin_prefetch(ahead + kRowPrefetchBytes + byte);
      }
    }
  }
}

// Adds to kVectors vectors of outputs in C. The lines are one chunk of several rows, or,
// with kOneRow, neighbouring chunks of one row.
template <int kLines, int kVectors, bool kOneRow, class Element>
HWY_NOINLINE void multiply_tile(const Operands<Element>& in) {
  Floats sums[kLines][kVectors];
  clear(sums);
  const int64_t width = in.width;
  const Element* pair = in.weight;
  for (const float *a = in.staged, *end = a + in.depth; a != end;) {
    if constexpr (!kOneRow) {
      in.upcoming->weight.advance(kLines * kVectors * kLanes * kStepDepth);
      in.upcoming->a.advance(kLines * kVectors * kLanes * kStepDepth);
    }
    if constexpr (!kOneRow && kUnrollsSteps) {
      MOER_UNROLL for (int done = 0; done < kStepDepth; done += 2, a += 2, pair += 2 * width) {
        add_pair<kOneRow>(a, pair, width, sums);
      }
    } else {
      const float* step_end = kOneRow ? end : a + kStepDepth;
      MOER_NO_UNROLL for (; a != step_end; a += 2, pair += 2 * width) {
        add_pair<kOneRow>(a, pair, width, sums);
      }
    }
  }
  float* c = in.c;
  const int64_t stride = kOneRow ? 0 : in.stride;
  MOER_UNROLL for (int line = 0; line < kLines; ++line, c += stride) {
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) add_to(c + v * kLanes, sums[line][v]);
  }
}

// `in.depth` inputs of one row, which may be many chunks. With too few outputs to hide the
// multiply-add's latency, several chunks are summed at once.
template <int kVectors = kMaxVectors, class Element>
void multiply_row(Operands<Element> in, int64_t vectors) {
  constexpr int kLines = kChains / kVectors;
  for (; vectors >= kVectors; vectors -= kVectors, in.skip_outputs(kVectors * kLanes)) {
    Operands<Element> part = in;
    for (int64_t left = in.depth; left > 0;) {
      const bool several = left >= kLines * kChunk;
      part.depth = std::min<int64_t>(left, kChunk);
      several ? multiply_tile<kLines, kVectors, true>(part)
              : multiply_tile<1, kVectors, true>(part);
      const int64_t done = several ? kLines * kChunk : part.depth;
      left -= done;
      part.staged += done;
      part.weight += done * in.width;
    }
  }
  if constexpr (kVectors > 1) multiply_row<kVectors / 2>(in, vectors);
}

// One chunk of kRows rows, in the widest tiles that fit. It changes `in` and then restores it: a
// copy would load 16 bytes that were just stored as 8, and stall.
template <int kRows, int kVectors = std::clamp(kChains / kRows, 2, kMaxVectors), class Element>
MOER_INLINE void multiply_across(Operands<Element>& in, int64_t vectors) {
  int64_t done = 0;
  for (; done + kVectors <= vectors; done += kVectors, in.skip_outputs(kVectors * kLanes)) {
    multiply_tile<kRows, kVectors, false>(in);
  }
  if constexpr (kVectors > 1) multiply_across<kRows, kVectors / 2>(in, vectors - done);
  in.skip_outputs(-done * kLanes);
}

// One chunk of `rows` rows, in the tallest tiles that fit.
template <int kRows = kTileRows, class Element>
void multiply_rows(Operands<Element>& in, int64_t vectors, int64_t rows) {
  if constexpr (kRows == 1) {
    if (rows == 1) multiply_row(in, vectors);
  } else {
    for (; rows >= kRows; rows -= kRows) {
      multiply_across<kRows>(in, vectors);
      in.staged += kRows * kChunk;
      in.c += kRows * in.stride;
    }
    multiply_rows<kRows % 3 == 0 ? kRows / 3 * 2 : kRows / 2>(in, vectors, rows);
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
