// A GEMM's weight, where its owner keeps it.
#pragma once

#include <cstddef>
#include <optional>

#include "moe_router/kit/experts_batch.hpp"

namespace moe_router::gemm {

// One factor for each block of `block_n` outputs by `block_k` inputs.
struct Scales {
  kit::Stack grid;  // at its first matrix; absent for a weight without scales
  int64_t block_n = 0, block_k = 0;
  int64_t columns = 0;  // of the grid
  int64_t first_n = 0;  // the weight's output 0, counted from the grid's
};

// N outputs by K inputs.
struct Weight {
  const std::byte* data;
  moer_dtype dtype;
  int64_t n, k;
  int64_t n_stride;                      // in bytes
  std::optional<int64_t> k_stride = {};  // in bytes, if the weight is transposed
  Scales scales = {};

  [[nodiscard]] const std::byte* row(int64_t output) const { return data + output * n_stride; }

  [[nodiscard]] int64_t bytes_of(int64_t inputs) const {
    return dtype == MOER_FP4X2 || dtype == MOER_INT4X2 ? inputs / 2 : inputs * kit::size_of(dtype);
  }

  // Outputs `first` to `end` - 1.
  [[nodiscard]] Weight slice(int64_t first, int64_t end) const {
    Weight part = *this;
    part.data = row(first);
    part.n = end - first;
    part.scales.first_n += first;
    return part;
  }

  // For a weight of floats that is not transposed.
  [[nodiscard]] float number(int64_t output, int64_t input) const {
    return kit::Stack{row(output), dtype, 0, 0, 1}.number(0, 0, input);
  }
};

inline Weight weight_of(const kit::View& matrix, int64_t n, int64_t k) {
  return {static_cast<const std::byte*>(matrix.data), matrix.dtype, n, k,
          matrix.stride * kit::size_of(matrix.dtype)};
}

}  // namespace moe_router::gemm
