// GEMM for a small M and a transposed weight. A few inputs' lines are read side by side across all
// the outputs, so that each page is read at once, and the runs' sums wait in scratch memory.
#pragma once

#include "cpu/gemm/gather.hpp"
#include "cpu/gemm/small_m.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

template <class Element>
bool suits_small_m_transposed(const Weight& weight, int64_t m) {
  return m <= kMaxWideRows && weight.k_stride && weight.n_stride == sizeof(Element) &&
         weight.n % kLanes == 0 && weight.k % kStepDepth == 0;
}

// Adds kStepDepth inputs to `sums`, which is [vector of outputs][row].
template <class Element, class A>
HWY_NOINLINE void add_lines(const std::byte* first, int64_t stride, int64_t outputs, const A* a,
                            int64_t m, const std::byte* ahead, float* sums) {
  constexpr int kWords = kStepDepth / kPerWord<Element>;
  using B = std::conditional_t<kPerWord<Element> == 1, float, PairFor<A> >;
  for (int64_t n = 0; n < outputs; n += kLanes) {
    const auto line = [&](int input) {
      return reinterpret_cast<const Element*>(first + input * stride) + n;
    };
    if (n * sizeof(Element) % kCacheLine == 0) {
      MOER_UNROLL for (int input = 0; input < kStepDepth; ++input) {
        __builtin_prefetch(ahead + input * stride + n * sizeof(Element));
      }
    }
    Ints words[kWords];
    MOER_UNROLL for (int i = 0; i < kWords; ++i) {
      words[i] = gather_words<Element, B>(line(i * kPerWord<Element>),
                                          line((i + 1) * kPerWord<Element> - 1));
    }
    MOER_NO_UNROLL for (int64_t row = 0; row < m; ++row, sums += kLanes) {
      Floats sum[1] = {hn::Load(kFloats, sums)};
      MOER_UNROLL for (int i = 0; i < kWords; ++i) {
        add_word<B>(a + row * kChunk + i * kPerWord<Element>, words[i], sum);
      }
      hn::Store(sum[0], kFloats, sums);
    }
  }
}

template <class Element, class A>
void multiply_small_m_transposed(const Weight& weight, const Block& block, float* c,
                                 const Weight* next) {
  auto* staged = reinterpret_cast<A*>(block.scratch);
  auto* sums = reinterpret_cast<float*>(staged + block.m * kChunk);
  const int64_t stride = *weight.k_stride;
  const int64_t lead = round_up(divide_up(kLeadBytes, weight.n * weight.n_stride), kStepDepth);
  for (int64_t first = 0; first < weight.k; first += kChunk) {
    const int64_t end = std::min(first + kChunk, weight.k);
    stage(block, first, end - first, staged);
    std::fill_n(sums, block.m * weight.n, 0.0F);
    for (int64_t k = first; k < end; k += kStepDepth) {
      const int64_t later = k + lead;
      const std::byte* ahead = later >= weight.k && next != nullptr
                                   ? next->data + (later - weight.k) * stride
                                   : weight.data + std::min(later, weight.k - kStepDepth) * stride;
      add_lines<Element>(weight.data + k * stride, stride, weight.n, staged + (k - first), block.m,
                         ahead, sums);
    }
    const float* sum = sums;
    for (int64_t n = 0; n < weight.n; n += kLanes) {
      for (int64_t row = 0; row < block.m; ++row, sum += kLanes) {
        add_to(c + row * block.c_stride + n, hn::Load(kFloats, sum));
      }
    }
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
