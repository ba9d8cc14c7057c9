// Copies a chunk of A to where the tiles broadcast its elements from: widened to f32, or as bf16.
#pragma once

#include "cpu/gemm/elements.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

template <class Element>
MOER_INLINE void widen_row(const Element* from, int64_t count, int64_t padded, float* to) {
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes) hn::Store(load_floats(from + k), kFloats, to + k);
  if (k == padded) return;
  Element tail[kLanes]{};
  std::copy(from + k, from + count, tail);
  hn::Store(load_floats(tail), kFloats, to + k);
  std::fill(to + k + kLanes, to + padded, 0.0F);
}

// Only AVX-512 stages pairs, so a vector is kDepthMultiple elements.
template <class Pair>
MOER_INLINE void copy_pairs(const Bf16* from, int64_t count, Pair* to) {
  const auto copy = [](const Bf16* pairs, Pair* place) MOER_LAMBDA {
    const Ints words = load_words(pairs);
    store_words(std::is_same_v<Pair, Bf16> ? words : swap_halves(words),
                reinterpret_cast<std::byte*>(place));
  };
  int64_t k = 0;
  for (; k + kDepthMultiple <= count; k += kDepthMultiple) copy(from + k, to + k);
  if (k == count) return;
  Bf16 tail[kDepthMultiple]{};
  std::copy(from + k, from + count, tail);
  copy(tail, to + k);
}

// Writes `count` inputs of each row, kChunk elements apart, and pads them with zeros to a multiple
// of kDepthMultiple, which it returns. Only a single row may be longer than a chunk.
template <class Staged>
HWY_NOINLINE int64_t stage(const Block& block, int64_t first, int64_t count, Staged* staged) {
  const int64_t padded = round_up(count, kDepthMultiple);
  const auto stage_rows = [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t row = 0; row < block.m; ++row) {
      const Element* from = block.a.row<Element>(block.a_rows ? block.a_rows[row] : row) + first;
      if constexpr (std::is_same_v<Staged, float>) {
        widen_row(from, count, padded, staged + row * kChunk);
      } else {
        copy_pairs(from, count, staged + row * kChunk);
      }
      // Rows at no fixed stride are beyond a Prefetcher.
      if (block.a_rows == nullptr || first + count == block.k) continue;
      for (int64_t k = 0; k < kChunk; k += kCacheLine / sizeof(Element)) {
        __builtin_prefetch(from + kChunk + k, 0, 2);
      }
    }
  };
  if constexpr (std::is_same_v<Staged, float>) {
    with_element(block.a.dtype, stage_rows);
  } else {
    stage_rows(static_cast<const Bf16*>(nullptr));
  }
  return padded;
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
