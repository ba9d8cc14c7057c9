// The innermost loops: a tile of C, summed in registers over one chunk of a panel.
//
// `B` is the panel's element type and `A` the staged one: float for fused multiply-adds, or
// SwappedBf16 for dot products.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/gemm/elements.hpp"
#include "cpu/gemm/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// Vectors of sums that fill three quarters of the registers.
constexpr int kTileSums = kLanes == 16 || HWY_ARCH_ARM_A64 ? 24 : 12;

// A tile that widens its weights is tall, so that it widens few.
template <class A>
constexpr int kTileRows = std::is_same_v<A, float> ? kTileSums / 2 : kTileSums / 4;

// Independent sums that keep two multiply-add units with a latency of four busy.
constexpr int kChains = 8;
constexpr int kMaxVectors = std::min<int>(kChains, kMaxPanelWidth / kLanes);

// A tile prefetches once in this many inputs.
constexpr int kStepDepth = 8;

// The runs of one chunk of a panel.
struct Runs {
  int64_t depth, count;
  alignas(kCacheLine) float scales[kChunk / kit::kBlockInputsUnit][kMaxPanelWidth];
};

template <class B, class A>
struct Operands {
  const A* a;              // staged, in rows of kChunk
  const std::byte* panel;  // at the chunk's first input
  int64_t width;
  const Runs* runs;
  float* c;  // at the panel's first output
  int64_t c_stride;
  Upcoming* upcoming;
};

// The bytes of one output at one line of a panel. Only a packed f16 panel holds no words.
template <class B>
constexpr int kLaneBytes = std::is_same_v<B, F16> ? 2 : 4;

// One vector of weights from the first or second of two neighbouring inputs.
template <class B>
MOER_INLINE Floats load_weights(const std::byte* pair, int64_t width, int second, int vector) {
  if constexpr (kPerWord<B> == 2) {
    return widen_half(load_words(pair + vector * sizeof(Ints)),
                      second ^ std::is_same_v<B, SwappedBf16>);
  } else {
    return load_floats(reinterpret_cast<const B*>(pair) + second * width + vector * kLanes);
  }
}

// A compiler barrier that pins a vector to a register here. Without it GCC reorders a tile until it
// spills, reloads the weights for each row, and copies sums between registers.
template <class Vector>
MOER_INLINE void pin([[maybe_unused]] Vector& vector) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+v"(vector.raw));
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+w"(vector.raw));
#endif
}

template <int kRows, int kVectors>
MOER_INLINE void clear(Floats (&sums)[kRows][kVectors]) {
  MOER_UNROLL for (auto& row : sums) {
    MOER_UNROLL for (Floats& sum : row) sum = hn::Zero(kFloats);
  }
}

MOER_INLINE void add_to(float* c, Floats sum) {
  hn::StoreU(hn::Add(hn::LoadU(kFloats, c), sum), kFloats, c);
}

// Each add_pair adds two neighbouring inputs to a tile's sums.
template <class B, int kRows, int kVectors>
MOER_INLINE void add_pair(const float* a, const std::byte* pair, int64_t width,
                          Floats (&sums)[kRows][kVectors]) {
  MOER_UNROLL for (int second = 0; second < 2; ++second) {
    // Forces a second load of each bf16 pair: no register is free to keep it.
    if constexpr (kRows > 2) asm volatile("" : "+r"(pair));
    Floats weights[kVectors];
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      Floats value = hn::Set(kFloats, a[row * kChunk + second]);
      MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (row == 0) pin(weights[v] = load_weights<B>(pair, width, second, v));
        pin(sums[row][v] = hn::MulAdd(value, weights[v], sums[row][v]));
        if (row + 1 == kRows) pin(weights[v]);
      }
      pin(value);
    }
  }
}

// Adds each word's two products to its lane, the upper halves' first. Only AVX-512 has it.
template <class Words>
MOER_INLINE void add_products(Words a, Words b, Floats& sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
}

#if HWY_TARGET == HWY_AVX3
template <class B, int kRows, int kVectors>
MOER_INLINE void add_pair(const SwappedBf16* a, const std::byte* pair, int64_t /*width*/,
                          Floats (&sums)[kRows][kVectors]) {
  Ints weights[kVectors];
  MOER_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = load_words(pair + v * sizeof(Ints));
  MOER_UNROLL for (int row = 0; row < kRows; ++row) {
    int32_t word = 0;
    std::memcpy(&word, a + row * kChunk, sizeof(word));
    const Ints values = hn::Set(kInts, word);
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) add_products(values, weights[v], sums[row][v]);
  }
}

#endif

// Adds kStepDepth inputs to a tile's sums, and moves past them.
template <class B, class A, int kRows, int kVectors>
MOER_INLINE void add_step(const A*& a, const std::byte*& line, int64_t width,
                          Floats (&sums)[kRows][kVectors]) {
  const int64_t pair_bytes = bytes_of<B>(2 * width);
  if constexpr (kTarget == HWY_AVX2 || !std::is_same_v<A, float>) {
    // One pair is too little work to hide the loop.
    MOER_UNROLL for (int done = 0; done < kStepDepth; done += 2, a += 2, line += pair_bytes) {
      add_pair<B>(a, line, width, sums);
    }
  } else {
    MOER_NO_UNROLL for (const A* end = a + kStepDepth; a != end; a += 2, line += pair_bytes) {
      add_pair<B>(a, line, width, sums);
    }
  }
}

// Adds to kRows rows of C, at kVectors vectors of the panel's outputs from `first` on.
template <int kRows, int kVectors, class B, class A>
HWY_NOINLINE void multiply_tile(const Operands<B, A>& in, int64_t first) {
  constexpr int kStepWork = kRows * kVectors * kLanes * kStepDepth;
  const int64_t width = in.width, c_stride = in.c_stride;
  const A* a = in.a;
  const std::byte* line = in.panel + first * kLaneBytes<B>;
  Prefetcher weight = in.upcoming->weight;  // a local stays in registers
  for (int run = 0; run < in.runs->count; ++run) {
    Floats sums[kRows][kVectors];
    clear(sums);
    const A* end = a + in.runs->depth;
    do {
      weight.advance(kStepWork);
      if constexpr (std::is_same_v<A, float>) in.upcoming->a.advance(kStepWork);
      add_step<B>(a, line, width, sums);
    } while (a != end);
    Floats scales[kVectors];
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = hn::Load(kFloats, in.runs->scales[run] + first + v * kLanes);
    }
    float* c = in.c + first;
    MOER_UNROLL for (int row = 0; row < kRows; ++row, c += c_stride) {
      asm volatile("" : "+r"(c));  // or GCC keeps every row's address, and spills them
      MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats total = hn::LoadU(kFloats, c + v * kLanes);
        hn::StoreU(hn::MulAdd(sums[row][v], scales[v], total), kFloats, c + v * kLanes);
      }
    }
  }
  in.upcoming->weight = weight;
}

// Where AVX-512 has the registers, a tile spans the panel, and so reads it in order.
template <int kRows, class A>
constexpr int kTileVectors = std::is_same_v<A, float> && (kLanes != 16 || kRows > 6)
                                 ? std::clamp<int>(std::bit_floor(0U + kChains / kRows), 2,
                                                   kMaxVectors)
                                 : kMaxVectors;

// kRows rows by the outputs `first` to `end` - 1 of the panel, in the widest tiles that fit.
template <int kRows, int kVectors, class B, class A>
MOER_INLINE void multiply_across(const Operands<B, A>& in, int64_t first, int64_t end) {
  for (; first + kVectors * kLanes <= end; first += kVectors * kLanes) {
    multiply_tile<kRows, kVectors>(in, first);
  }
  if constexpr (kVectors > 1) multiply_across<kRows, kVectors / 2>(in, first, end);
}

// One chunk of `m` rows by `outputs`, a multiple of kLanes, in the tallest tiles that fit.
template <class B, class A, int kRows = kTileRows<A> >
void multiply_rows(Operands<B, A>& in, int64_t m, int64_t outputs) {
  // A last tile of one or two rows would have too few chains, so the one before it leaves it more.
  const int64_t spared = kRows > 4 ? 2 : 0;
  for (; m == kRows || m > kRows + spared; m -= kRows) {
    multiply_across<kRows, kTileVectors<kRows, A> >(in, 0, outputs);
    in.a += kRows * kChunk;
    in.c += kRows * in.c_stride;
  }
  constexpr int kShorter = kRows > 8 ? 8 : kRows > 6 ? 6 : kRows > 4 ? 4 : kRows - 1;
  if constexpr (kShorter > 0) {
    if (m > 0) multiply_rows<B, A, kShorter>(in, m, outputs);
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
