// Widens hidden states to f32, from where the kernels broadcast them.
#pragma once

#include "cpu/gate/kernel.hpp"
#include "cpu/lanes.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {

using namespace simd::MOER_ISA;

// Writes `count` columns of each row, kChunk floats apart, and pads them with zeros to a multiple
// of kColumnMultiple, which it returns. Only a single row may be longer than a chunk.
inline HWY_NOINLINE int64_t stage(const kit::View& hidden, int64_t rows, int64_t first,
                                  int64_t count, float* staged) {
  const int64_t padded = round_up(count, kColumnMultiple);
  with_element(hidden.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t row = 0; row < rows; ++row, staged += kChunk) {
      const Element* from = hidden.row<const Element>(row) + first;
      int64_t column = 0;
      for (; column + kLanes <= count; column += kLanes) {
        hn::Store(load_floats(from + column), kFloats, staged + column);
      }
      for (; column < count; ++column) staged[column] = hidden.number(row, first + column);
      std::fill(staged + count, staged + padded, 0.0F);
    }
  });
  return padded;
}

}  // namespace moe_router::cpu_gate::MOER_ISA
HWY_AFTER_NAMESPACE();
