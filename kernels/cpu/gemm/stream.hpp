// The loops around the tiles, for a weight that is read in place.
//
// Each chunk of A is staged once and serves every panel. Each chunk of a panel is brought into
// scratch memory, where every row finds it in cache. Meanwhile the next span, some whole chunks of
// all the outputs, is prefetched in the order in which it lies in memory.
#pragma once

#include "cpu/gemm/gather.hpp"
#include "cpu/gemm/scales.hpp"
#include "cpu/gemm/stage.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// Two spans and a block of C stay in L2.
constexpr int64_t kSpanBytes = 256 << 10;

// The inputs of each of a weight's spans but the last.
inline int64_t span_depth(const Weight& weight) {
  const int64_t bytes = weight.n * weight.bytes_of(weight.k);
  return round_up(divide_up(weight.k, divide_up(bytes, kSpanBytes)), kChunk);
}

// Fetches `pieces` runs of bytes over `work`.
inline Prefetcher fetching(const void* first, int64_t pieces, int64_t bytes, int64_t stride,
                           int64_t work) {
  bytes = std::max<int64_t>(bytes, 1);  // an odd stride only makes the prefetching useless
  if (stride == bytes) return {first, pieces * bytes, pieces * bytes, work};
  return {first, bytes, stride, work / pieces};
}

inline Prefetcher fetching_span(const Weight& weight, int64_t k, int64_t work) {
  const int64_t depth = std::min(span_depth(weight), weight.k - k);
  if (weight.k_stride) {
    return fetching(weight.data + k * *weight.k_stride, depth, weight.n * weight.n_stride,
                    *weight.k_stride, work);
  }
  return fetching(weight.data + weight.bytes_of(k), weight.n, weight.bytes_of(depth),
                  weight.n_stride, work);
}

inline Prefetcher fetching_scales(const Weight& weight, int64_t work) {
  const Scales& scales = weight.scales;
  if (!scales.grid) return {};
  const int64_t size = kit::size_of(scales.grid.dtype), stride = scales.grid.output_stride * size;
  const auto* first = static_cast<const std::byte*>(scales.grid.data);
  return fetching(first + scales.first_n / scales.block_n * stride,
                  divide_up(weight.n, scales.block_n), divide_up(weight.k, scales.block_k) * size,
                  stride, work);
}

// Fetches the chunk of A that follows the one at `k`, while that is multiplied by `outputs`.
inline Prefetcher fetching_a(const Block& block, int64_t k, int64_t outputs) {
  if (block.a_rows != nullptr || k + kChunk >= block.k) return {};
  const int64_t size = kit::size_of(block.a.dtype);
  return {static_cast<std::byte*>(block.a.data) + (k + kChunk) * size, kChunk * size,
          block.a.stride * size, outputs * kChunk};
}

// Decodes a chunk of a panel once, for more rows than a tile decodes for.
template <class Element, class Pair>
HWY_NOINLINE void decode_panel(const std::byte* words, int64_t depth, int64_t outputs,
                               int64_t width, std::byte* to) {
  const int64_t line = width * sizeof(int32_t);
  for (int64_t k = 0; k < depth; k += kPerWord<Element>) {
    for (int64_t at = 0; at < outputs * int64_t{sizeof(int32_t)}; at += sizeof(Ints)) {
      Pairs<Element> pairs;
      Decoder<Element, Pair>()(load_words(words + at), pairs);
      MOER_UNROLL for (int i = 0; i < kPerWord<Element> / 2; ++i) {
        store_words(pairs[i], to + i * line + at);
      }
    }
    words += line;
    to += kPerWord<Element> / 2 * line;
  }
}

// A matrix unit keeps its sums to itself, so it needs the scales in the weights.
inline HWY_NOINLINE void scale_panel(const Runs& runs, int64_t outputs, std::byte* panel) {
  for (int run = 0, k = 0; run < runs.count; ++run) {
    for (; k < runs.ends[run]; k += 2, panel += kMaxPanelWidth * sizeof(int32_t)) {
      for (int64_t n = 0; n < outputs; n += kLanes) {
        const Floats scale = hn::Load(kFloats, runs.scales[run] + n);
        std::byte* at = panel + n * sizeof(int32_t);
        const Ints pairs = load_words(at);
        store_words(hn::Or(round_to_bf16(hn::Mul(widen_half(pairs, 0), scale)),
                           hn::ShiftLeft<16>(round_to_bf16(hn::Mul(widen_half(pairs, 1), scale)))),
                    at);
      }
    }
  }
}

// `A` is float for multiply-adds, SwappedBf16 for dot products, and Bf16 for a matrix unit.
template <class Element, class A>
class Stream {
 public:
  Stream(const Weight& weight, const Block& block, const Bf16Units& units)
      : weight_(weight),
        block_(block),
        units_(units),
        staged_(reinterpret_cast<A*>(block.scratch)),
        panel_(block.scratch + round_up(block.m, kUnitRows) * kChunk * sizeof(A)) {
    if (!weight.scales.grid) set_unscaled(runs_);
  }

  // `c` is at the weight's output 0.
  void multiply(float* c, const Weight* next) {
    const int64_t outputs = round_up(weight_.n, kLanes);
    const int64_t span = span_depth(weight_);
    // A matrix unit leaves no time to prefetch in.
    const int64_t work = outputs * (kPackingCost<Element> + (kOnMatrixUnit ? 0 : block_.m));
    Prefetcher scales = next ? fetching_scales(*next, weight_.k) : Prefetcher();
    for (int64_t first = 0; first < weight_.k; first += span) {
      const int64_t end = std::min(first + span, weight_.k);
      upcoming_.weight = end < weight_.k ? fetching_span(weight_, end, work * span)
                         : next          ? fetching_span(*next, 0, work * (end - first))
                                         : Prefetcher();
      for (int64_t k = first; k < end; k += kChunk) {
        const int64_t count = std::min<int64_t>(kChunk, end - k);
        const int64_t depth = stage(block_, k, count, staged_);
        const int64_t column = cut_runs(weight_, k, depth, runs_);
        upcoming_.a = fetching_a(block_, k, outputs);
        scales.advance(count);
        for (int64_t n = 0; n < outputs; n += kWidth) {
          multiply_panel(n, std::min(kWidth, outputs - n), k, depth, column, c + n);
        }
      }
    }
  }

 private:
  static constexpr bool kOnMatrixUnit = std::is_same_v<A, Bf16>;
  using Pair = PairFor<A>;
  // What the panel holds before any decoding.
  using B = std::conditional_t<std::is_same_v<Element, F16>, float,
                               std::conditional_t<std::is_same_v<Element, Bf16>, Pair, Element> >;

  // 16 KiB of it stay in L1. AVX-512's taller tiles load few enough weights to take them from L2.
  static constexpr int64_t kWidth = kLanes == 16 ? kMaxPanelWidth : kBits<B> == 32 ? 16 : 32;
  static constexpr int64_t kDecodedBytes = kWidth * kChunk * sizeof(Bf16);

  void multiply_panel(int64_t n, int64_t outputs, int64_t k, int64_t depth, int64_t column,
                      float* c) {
    const int64_t vectors = outputs / kLanes;
    if constexpr (kIsQuantized<Element>) {
      std::byte* words = panel_ + kDecodedBytes;
      transpose_panel<Element, B>(weight_, n, vectors, k, depth, words, kWidth, upcoming_.weight);
      // Scales per output or per tensor stay the same from chunk to chunk.
      if (weight_.scales.grid &&
          (n != scaled_n_ || column + runs_.count != scaled_end_ || column != scaled_column_)) {
        load_scales(weight_, n, outputs, column, runs_);
        scaled_n_ = n, scaled_column_ = column, scaled_end_ = column + runs_.count;
      }
      if constexpr (!kOnMatrixUnit) {
        if (block_.m <= kMaxDecodingRows) return multiply_tiles<B>(words, outputs, c);
      }
      decode_panel<Element, Pair>(words, depth, outputs, kWidth, panel_);
    } else if (!weight_.k_stride) {
      transpose_panel<Element, B>(weight_, n, vectors, k, depth, panel_, kWidth, upcoming_.weight);
    } else {
      gather_panel<Element, B>(weight_, n, vectors, k, depth, panel_, kWidth, upcoming_.weight);
    }
    if constexpr (kOnMatrixUnit) {
      if (weight_.scales.grid) scale_panel(runs_, outputs, panel_);
      units_.matrix_unit({&staged_->bits, block_.m, depth, panel_, outputs, c, block_.c_stride});
    } else {
      multiply_tiles<std::conditional_t<kIsQuantized<Element>, Pair, B> >(panel_, outputs, c);
    }
  }

  template <class Held>
  void multiply_tiles(const std::byte* panel, int64_t outputs, float* c) {
    Operands<Held, A> in{staged_, panel, kWidth, &runs_, c, block_.c_stride, &upcoming_};
    multiply_rows(in, block_.m, outputs);
  }

  Runs runs_;
  const Weight& weight_;
  const Block& block_;
  const Bf16Units& units_;
  A* staged_;
  std::byte* panel_;
  Upcoming upcoming_;
  int64_t scaled_n_ = -1, scaled_column_ = 0, scaled_end_ = 0;  // of the scales in runs_
};

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
