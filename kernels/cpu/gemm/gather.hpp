// Fills a panel from a transposed weight, whose outputs are adjacent already.
#pragma once

#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// One line of a panel of `B`: the weights at `first`, and for bf16 those at `second` too.
template <class Element, class B>
MOER_INLINE Ints gather_words(const Element* first, const Element* second) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    if constexpr (std::is_same_v<B, SwappedBf16>) std::swap(first, second);
    return hn::Or(load_16_bits(&first->bits), hn::ShiftLeft<16>(load_16_bits(&second->bits)));
  } else {
    return hn::BitCast(kInts, load_floats(first));
  }
}

// As transpose_panel.
template <class Element, class B>
HWY_NOINLINE void gather_panel(const Weight& weight, int64_t n, int64_t vectors, int64_t k,
                               int64_t depth, std::byte* panel, int64_t width, Prefetcher& ahead) {
  const int64_t outputs = std::min(vectors * kLanes, weight.n - n);
  const int64_t inputs = weight.k, n_stride = weight.n_stride, k_stride = *weight.k_stride;
  const bool is_dense = n_stride == sizeof(Element) && outputs == vectors * kLanes;
  const std::byte* first = weight.row(n);
  Prefetcher local = ahead;  // it stays in registers
  for (const int64_t end = k + depth; k < end; k += kPerWord<Element>) {
    const Element* lines[2];
    Element copies[2][kMaxPanelWidth];
    MOER_UNROLL for (int i = 0; i < 2; ++i) {
      const int64_t input = k + std::min(i, kPerWord<Element> - 1);
      if (HWY_LIKELY(is_dense && input < inputs)) {
        lines[i] = reinterpret_cast<const Element*>(first + input * k_stride);
        continue;
      }
      std::memset(copies[i], 0, sizeof(copies[i]));
      for (int64_t output = 0; input < inputs && output < outputs; ++output) {
        std::memcpy(copies[i] + output, first + input * k_stride + output * n_stride,
                    sizeof(Element));
      }
      lines[i] = copies[i];
    }
    for (int64_t v = 0; v < vectors; ++v) {
      store_words(gather_words<Element, B>(lines[0] + v * kLanes, lines[1] + v * kLanes),
                  panel + v * sizeof(Ints));
    }
    panel += width * sizeof(int32_t);
    local.advance(kPackingCost<Element> * kPerWord<Element> * vectors * kLanes);
  }
  ahead = local;
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
