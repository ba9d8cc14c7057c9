// Reads a weight in the caller's layout, and transposes it in registers so that each lane has a
// chain of its own.
//
// A strip is kLanes outputs by a few 32-bit words.
#pragma once

#include "cpu/gemm/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// A strip is square, except on AVX2, which is short of registers and shuffle units. There it is
// loaded half a vector at a time, which saves the shuffles across halves. f16 stays square, since
// it is widened a whole vector at a time.
template <class Element>
constexpr int kStripWords = (kTarget == HWY_AVX2 && !std::is_same_v<Element, F16>) ? 4 : kLanes;

template <class Element>
constexpr int kStripDepth = (kPerWord<Element> * kStripWords<Element>);

template <class Element>
using Strip = Ints[kStripWords<Element>];

// Bringing a weight into a panel takes about as long as multiplying it by this many rows.
template <class Element>
constexpr int kPackingCost = kBits<Element> / 4;

#if HWY_TARGET == HWY_SCALAR
MOER_INLINE void transpose(Ints (&/*strip*/)[1]) {}
#else
// A vector of 16-byte blocks from kLanes / 4 places.
template <class PlaceOf>
MOER_INLINE Ints load_blocks(const PlaceOf& place_of) {
  const auto block = [&](int index) MOER_LAMBDA {
    return hn::LoadU(hn::Full128<uint8_t>(), reinterpret_cast<const uint8_t*>(place_of(index)));
  };
#if HWY_MAX_BYTES == 64
  const hn::Full256<uint8_t> half;
  return hn::BitCast(kInts, hn::Combine(kBytes, hn::Combine(half, block(3), block(2)),
                                        hn::Combine(half, block(1), block(0))));
#elif HWY_MAX_BYTES == 32
  return hn::BitCast(kInts, hn::Combine(kBytes, block(1), block(0)));
#else
  return hn::BitCast(kInts, block(0));
#endif
}

// The even or the odd 128-bit blocks of `a`, then those of `b`.
template <bool kOdd>
MOER_INLINE Ints every_other_block(Ints a, Ints b) {
#if HWY_MAX_BYTES == 64
  return Ints{_mm512_maskz_shuffle_i32x4(0xFFFF, a.raw, b.raw, kOdd ? 0xDD : 0x88)};
#else
  return kOdd ? hn::ConcatUpperUpper(kInts, b, a) : hn::ConcatLowerLower(kInts, b, a);
#endif
}

template <int kWords>
MOER_INLINE void transpose(Ints (&strip)[kWords]) {
  // Two rounds of interleaving transpose 4 x 4 words within each 128-bit block.
  MOER_UNROLL for (int first = 0; first < kWords; first += 4) {
    MOER_UNROLL for (int round = 0; round < 2; ++round) {
      Ints* four = strip + first;
      const Ints a = four[0], b = four[1], c = four[2], d = four[3];
      four[0] = hn::InterleaveLower(kInts, a, c);
      four[1] = hn::InterleaveUpper(kInts, a, c);
      four[2] = hn::InterleaveLower(kInts, b, d);
      four[3] = hn::InterleaveUpper(kInts, b, d);
    }
  }
  // Rounds of de-interleaving then transpose the blocks among every fourth vector.
  constexpr int kBlocks = kWords / 4;
  MOER_UNROLL for (int first = 0; first < 4; ++first) {
    MOER_UNROLL for (int round = 1; round < kBlocks; round *= 2) {
      Ints old[kBlocks];
      MOER_UNROLL for (int i = 0; i < kBlocks; ++i) old[i] = strip[first + 4 * i];
      MOER_UNROLL for (int i = 0; i < kBlocks / 2; ++i) {
        strip[first + 4 * i] = every_other_block<false>(old[2 * i], old[2 * i + 1]);
        strip[first + 4 * i + kLanes / 2] = every_other_block<true>(old[2 * i], old[2 * i + 1]);
      }
    }
  }
}
#endif

// kOutputs neighbouring rows of the caller's weight. It never reads outside them.
template <class Element, int kOutputs = kLanes>
class WeightRows {
 public:
  // Outputs past the weight's end repeat its last one, and their sums are never used.
  WeightRows(const Weight& weight, int64_t first_n) : row_bytes_(bytes_of<Element>(weight.k)) {
    const std::byte* row = weight.row(std::min(first_n, weight.n - 1));
    if (first_n + kOutputs <= weight.n) {
      MOER_UNROLL for (int i = 0; i < kOutputs; ++i) rows_[i] = row + i * weight.n_stride;
    } else {
      for (int i = 0; i < kOutputs; ++i) rows_[i] = weight.row(std::min(first_n + i, weight.n - 1));
    }
  }

  // The transposed strip at `k` of one vector of outputs. Past the rows' end it holds zeros.
  MOER_INLINE void load(int vector, int64_t k, Strip<Element>& strip) {
    const std::byte* const* rows = rows_ + vector * kLanes;
    int64_t at = bytes_of<Element>(k);
    if (HWY_UNLIKELY(row_bytes_ - at < kStripBytes)) {
      rows = copy_tail(rows, at);
      at = 0;
    }
    MOER_UNROLL for (int lane = 0; lane < kStripWords<Element>; ++lane) {
      if constexpr (std::is_same_v<Element, F16>) {
        strip[lane] =
            hn::BitCast(kInts, load_floats(reinterpret_cast<const F16*>(rows[lane] + at)));
      } else if constexpr (kStripWords<Element> < kLanes) {
#if HWY_TARGET != HWY_SCALAR
        strip[lane] = load_blocks([&](int block) { return rows[lane + 4 * block] + at; });
#endif
      } else {
        strip[lane] = load_words(rows[lane] + at);
      }
    }
    transpose(strip);
  }

 private:
  static constexpr int64_t kStripBytes = bytes_of<Element>(kStripDepth<Element>);

  HWY_NOINLINE const std::byte* const* copy_tail(const std::byte* const* rows, int64_t at) {
    const int64_t count = std::max<int64_t>(row_bytes_ - at, 0);
    for (int lane = 0; lane < kLanes; ++lane) {
#if HWY_TARGET == HWY_AVX3
      store_words({_mm512_maskz_loadu_epi8((1ULL << count) - 1, rows[lane] + at)}, tail_[lane]);
#else
      std::memset(tail_[lane], 0, sizeof(Ints));
      if (count > 0) std::memcpy(tail_[lane], rows[lane] + at, count);
#endif
      tail_rows_[lane] = tail_[lane];
    }
    return tail_rows_;
  }

  alignas(sizeof(Ints)) std::byte tail_[kLanes][sizeof(Ints)];
  int64_t row_bytes_;
  const std::byte* rows_[kOutputs];
  const std::byte* tail_rows_[kLanes];
};

// For a loop that reads a vector of rows side by side from input `first` to `end`, and then the
// next outputs' rows.
MOER_INLINE void prefetch_rows(const Weight& weight, int64_t n, int64_t k, int64_t first,
                               int64_t end) {
  constexpr int64_t kLine = kCacheLine / sizeof(Bf16);
  if (k % kLine != 0) return;
  const int64_t ahead = k + 8 * kLine;
  const std::byte* line = ahead < end
                              ? weight.row(n) + bytes_of<Bf16>(ahead)
                              : weight.row(n + kLanes) + bytes_of<Bf16>(ahead - (end - first));
  MOER_UNROLL for (int row = 0; row < kLanes; ++row, line += weight.n_stride) {
    __builtin_prefetch(line);
    asm("" : "+r"(line));  // or GCC keeps every row's address, and spills them
  }
  // A line here and there of the next outputs has their pages in the TLB when they are reached.
  __builtin_prefetch(weight.row(n + kLanes + k / kLine % kLanes) + bytes_of<Bf16>(k), 0, 2);
}

// Writes `depth` inputs of `vectors` vectors of outputs into a panel of `B` that is `width` outputs
// wide. It prefetches meanwhile.
template <class Element, class B>
HWY_NOINLINE void transpose_panel(const Weight& weight, int64_t n, int64_t vectors, int64_t k,
                                  int64_t depth, std::byte* panel, int64_t width,
                                  Prefetcher& ahead) {
  Prefetcher local = ahead;  // it stays in registers
  for (int64_t vector = 0; vector < vectors; ++vector) {
    WeightRows<Element> rows(weight, n + vector * kLanes);
    std::byte* to = panel + vector * sizeof(Ints);
    for (int64_t done = 0; done < depth; done += kStripDepth<Element>) {
      // A caller that goes a chunk at a time has prefetched it.
      if (std::is_same_v<B, Bf16> && depth > kChunk) {
        prefetch_rows(weight, n + vector * kLanes, k + done, k, k + depth);
      }
      Strip<Element> strip;
      rows.load(0, k + done, strip);
      MOER_UNROLL for (const Ints& word : strip) {
        store_words(std::is_same_v<B, SwappedBf16> ? swap_halves(word) : word, to);
        to += width * sizeof(int32_t);
      }
      local.advance(kPackingCost<Element> * kLanes * kStripDepth<Element>);
    }
  }
  ahead = local;
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
