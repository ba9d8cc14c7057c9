// The loops around the tiles, for a weight that is read in place.
//
// Each chunk of A is staged once and serves every panel. Each chunk of a panel is brought into
// scratch memory, where every row finds it in cache. Meanwhile the next of each is prefetched.
#pragma once

#include "cpu/gemm/decode.hpp"
#include "cpu/gemm/gather.hpp"
#include "cpu/gemm/scales.hpp"
#include "cpu/gemm/stage.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// Fetches the chunk of A that follows the one at `k`, while that is multiplied by `outputs`.
inline Prefetcher fetching_a(const Block& block, int64_t k, int64_t outputs) {
  if (block.a_rows != nullptr || k + kChunk >= block.k) return {};
  const int64_t size = kit::size_of(block.a.dtype);
  return {static_cast<std::byte*>(block.a.data) + (k + kChunk) * size, kChunk * size,
          block.a.stride * size, outputs * kChunk};
}

template <class Element, class Pair>
HWY_NOINLINE void decode_panel(moer_dtype dtype, const std::byte* words, int64_t depth,
                               int64_t outputs, int64_t width, std::byte* to) {
  const Decoder<Element, Pair> decode(dtype);
  const int64_t line = width * sizeof(int32_t);
  for (int64_t k = 0; k < depth; k += kPerWord<Element>) {
    for (int64_t at = 0; at < outputs * int64_t{sizeof(int32_t)}; at += sizeof(Ints)) {
      Pairs<Element> pairs;
      decode(load_words(words + at), pairs);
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
  for (int run = 0; run < runs.count; ++run) {
    for (int k = 0; k < runs.depth; k += 2, panel += kMaxPanelWidth * sizeof(int32_t)) {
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

// Whether lines of bf16 hold a number between 0 and kTinyBf16.
inline bool holds_tiny(const void* first, int64_t lines, int64_t bytes, int64_t stride) {
  const hn::ScalableTag<uint16_t> halves;
  const auto one = hn::Set(halves, 1);
  auto least = hn::Set(halves, UINT16_MAX);
  for (int64_t line = 0; line < lines; ++line) {
    const auto* from = static_cast<const uint16_t*>(first) + line * stride / 2;
    for (int64_t i = 0; i < bytes / 2; i += hn::MaxLanes(halves)) {
      const auto numbers = hn::Load(halves, from + i);
      least = hn::Min(least, hn::Sub(hn::Add(numbers, numbers), one));  // 0 wraps around
    }
  }
  return !hn::AllFalse(halves, hn::Lt(least, hn::Set(halves, 2 * kTinyBf16 - 1)));
}

// `A` is float for multiply-adds, SwappedBf16 for dot products, and Bf16 for a matrix unit.
template <class Element, class A>
class Stream {
 public:
  Stream(const Weight& weight, const Block& block, const Bf16Units& units = {})
      : weight_(weight),
        block_(block),
        units_(units),
        staged_(reinterpret_cast<A*>(block.scratch)),
        panel_(block.scratch + round_up(block.m, kUnitRows) * kChunk * sizeof(A)) {
    if constexpr (!kIsQuantized<Element>) set_unscaled(runs_);
  }

  // `c` is at the weight's output 0. With kExact it gives up, and returns false, where dot products
  // could differ from multiply-adds.
  template <bool kExact = false>
  bool multiply(float* c, const Weight* next) {
    const int64_t outputs = round_up(weight_.n, kLanes);
    Prefetcher scales = next != nullptr ? fetching_scales(*next, weight_.k) : Prefetcher();
    for (int64_t k = 0; k < weight_.k; k += kChunk) {
      const int64_t count = std::min<int64_t>(kChunk, weight_.k - k);
      const int64_t depth = stage(block_, k, count, staged_);
      if (kExact && holds_tiny(staged_, block_.m, depth * sizeof(A), kChunk * sizeof(A)))
        return false;
      runs_.depth = std::min<int64_t>(run_depth(weight_), depth);
      runs_.count = depth / runs_.depth;
      upcoming_.a = fetching_a(block_, k, outputs);
      scales.advance(count);
      for (int64_t n = 0; n < outputs; n += kWidth) {
        const int64_t width = std::min(kWidth, outputs - n);
        aim_prefetcher(n, width, k, depth, next);
        fill_panel(n, width, k, depth);
        if (kExact && holds_tiny(panel_, depth / 2, width * kWord, kWidth * kWord)) return false;
        multiply_panel(width, depth, c + n);
      }
    }
    return true;
  }

 private:
  static constexpr bool kOnMatrixUnit = std::is_same_v<A, Bf16>;
  static constexpr int64_t kWord = sizeof(int32_t);
  using B = std::conditional_t<kPerWord<Element> == 1, float, PairFor<A> >;

  // 16 KiB of it stay in L1. AVX-512's tiles load few enough weights to take some from L2.
  static constexpr int64_t kWidth = kLanes == 16 ? kMaxPanelWidth : 16384 / (kChunk * sizeof(B));

  // At the next panel's chunk. A transposed weight's panels share pages, so there it is at the next
  // chunk of all of them.
  void aim_prefetcher(int64_t n, int64_t width, int64_t k, int64_t depth, const Weight* next) {
    if (weight_.k_stride && n > 0) return;
    // A matrix unit leaves no time to prefetch in.
    const int64_t work = depth * (kPackingCost<Element> + (kOnMatrixUnit ? 0 : block_.m)) *
                         (weight_.k_stride ? weight_.n : width);
    if (!weight_.k_stride && n + kWidth < weight_.n) {
      upcoming_.weight = fetching_chunk(weight_, n + kWidth, kWidth, k, work);
    } else if (k + kChunk < weight_.k) {
      upcoming_.weight = fetching_chunk(weight_, 0, kWidth, k + kChunk, work);
    } else {
      upcoming_.weight = next != nullptr ? fetching_chunk(*next, 0, kWidth, 0, work) : Prefetcher();
    }
  }

  void fill_panel(int64_t n, int64_t width, int64_t k, int64_t depth) {
    const int64_t vectors = width / kLanes;
    Prefetcher& ahead = upcoming_.weight;
    if constexpr (kIsQuantized<Element>) {
      std::byte* words = panel_ + kWidth * kChunk * sizeof(B);
      transpose_panel<Element, Element>(weight_, n, vectors, k, depth, words, kWidth, ahead);
      for (int64_t first = 0; first < width; first += kLanes) {
        load_scales(weight_, n + first, k, depth, runs_.scales[0] + first, kMaxPanelWidth);
      }
      decode_panel<Element, B>(weight_.dtype, words, depth, width, kWidth, panel_);
    } else if (weight_.k_stride) {
      gather_panel<Element, B>(weight_, n, vectors, k, depth, panel_, kWidth, ahead);
    } else {
      transpose_panel<Element, B>(weight_, n, vectors, k, depth, panel_, kWidth, ahead);
    }
  }

  void multiply_panel(int64_t width, int64_t depth, float* c) {
    if constexpr (kOnMatrixUnit) {
      if (weight_.scales.grid) scale_panel(runs_, width, panel_);
      units_.matrix_unit({&staged_->bits, block_.m, depth, panel_, width, c, block_.c_stride});
    } else {
      Operands<B, A> in{staged_, panel_, kWidth, &runs_, c, block_.c_stride, &upcoming_};
      multiply_rows(in, block_.m, width);
    }
  }

  Runs runs_;
  const Weight& weight_;
  const Block& block_;
  Bf16Units units_;
  A* staged_;
  std::byte* panel_;
  Upcoming upcoming_;
};

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
