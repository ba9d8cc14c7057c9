// Copies a float matrix into a gate's own layout.
#pragma once

#include "moe_router/kit/batch.hpp"

namespace moe_router::simt {

// `to` has the type of `from`, or f32: nothing is narrowed. What it has beyond `from` becomes 0.
struct Repack {
  kit::View from;
  int64_t from_rows;
  int64_t from_columns;
  kit::View to;  // as many columns as its stride
  int64_t to_rows;

  MOER_INLINE void copy(int64_t row, int64_t column) const {
    const bool inside = row < from_rows && column < from_columns;
    if (to.dtype == MOER_F32) {
      to.row<float>(row)[column] = inside ? from.number(row, column) : 0.0F;
    } else {
      to.row<uint16_t>(row)[column] = inside ? from.row<uint16_t>(row)[column] : uint16_t{0};
    }
  }
};

// A vector counts as one column.
inline Repack repack_of(const moer_tensor& from, const kit::View& to, int64_t to_rows) {
  return {kit::view_of(&from), from.shape[0], from.rank == 2 ? from.shape[1] : 1, to, to_rows};
}

}  // namespace moe_router::simt
