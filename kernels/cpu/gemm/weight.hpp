// A GEMM's weight, where its owner keeps it.
#pragma once

#include <cstddef>

#include "moe_router/kit/view.hpp"

namespace moe_router::gemm {

// N outputs by K inputs.
struct Weight {
  const std::byte* data;
  moer_dtype dtype;
  int64_t n, k;
  int64_t n_stride;  // in bytes

  [[nodiscard]] const std::byte* row(int64_t output) const { return data + output * n_stride; }
  [[nodiscard]] float number(int64_t output, int64_t input) const {
    return kit::View{const_cast<std::byte*>(row(output)), 0, dtype}.number(0, input);
  }
};

inline Weight weight_of(const kit::View& matrix, int64_t n, int64_t k) {
  return {static_cast<const std::byte*>(matrix.data), matrix.dtype, n, k,
          matrix.stride * kit::size_of(matrix.dtype)};
}

}  // namespace moe_router::gemm
