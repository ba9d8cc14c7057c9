// Widens A to f32, from where the tiles broadcast its elements.
#pragma once

#include "cpu/gemm/gemm.hpp"
#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

using namespace simd::MOER_ISA;

// Writes `count` inputs of each row, kChunk floats apart, and pads them with zeros to a multiple
// of kDepthMultiple, which it returns. Only a single row may be longer than a chunk.
inline HWY_NOINLINE int64_t stage(const kit::View& a, int64_t rows, int64_t first, int64_t count,
                                  float* staged) {
  const int64_t padded = round_up(count, kDepthMultiple);
  with_element(a.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row, staged += kChunk) {
      const Element* from = a.row<const Element>(row) + first;
      int64_t k = 0;
      for (; k + kLanes <= count; k += kLanes) {
        hn::Store(load_floats(from + k), kFloats, staged + k);
      }
      for (; k < count; ++k) staged[k] = a.number(row, first + k);
      std::fill(staged + count, staged + padded, 0.0F);
    }
  });
  return padded;
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
