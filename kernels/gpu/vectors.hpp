// The widest load or store that a thread has, and the floats in one.
#pragma once

#include "gpu/block.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::simt {

constexpr int kVectorBytes = 16;

struct alignas(kVectorBytes) [[gnu::may_alias]] Vector {
  uint32_t words[kVectorBytes / 4];
};

// Element `index` of a vector of this type.
template <moer_dtype kDtype>
MOER_DEVICE float element_of(const Vector& vector, int index) {
  if constexpr (kDtype == MOER_F32) {
    return kit::float_of(vector.words[index]);
  } else {
    const auto bits = static_cast<uint16_t>(vector.words[index / 2] >> (index % 2 * 16));
    return kDtype == MOER_BF16 ? kit::from_bf16(bits) : kit::from_f16(bits);
  }
}

// Rounds to nearest even. The element must be 0 before.
template <moer_dtype kDtype>
MOER_DEVICE void set_element(Vector& vector, int index, float value) {
  if constexpr (kDtype == MOER_F32) {
    vector.words[index] = kit::bits_of(value);
  } else {
    const uint32_t bits = kDtype == MOER_BF16 ? kit::to_bf16(value) : kit::to_f16(value);
    vector.words[index / 2] |= bits << (index % 2 * 16);
  }
}

struct Matrix {
  kit::View view;
  int64_t rows, columns;

  // Whether every row is a whole number of aligned vectors.
  [[nodiscard]] bool has_vector_rows() const {
    const int size = kit::size_of(view.dtype);
    return reinterpret_cast<uintptr_t>(view.data) % kVectorBytes == 0 &&
           columns * size % kVectorBytes == 0 &&
           (rows <= 1 || view.stride * size % kVectorBytes == 0);
  }

  [[nodiscard]] Matrix some_rows(int64_t first, int64_t count) const {
    char* start = static_cast<char*>(view.data) + first * view.stride * kit::size_of(view.dtype);
    return {{start, view.stride, view.dtype}, count, columns};
  }
};

// A vector counts as one column.
inline Matrix matrix_of(const moer_tensor& tensor) {
  return {kit::view_of(&tensor), tensor.shape[0], tensor.rank == 2 ? tensor.shape[1] : 1};
}

}  // namespace moe_router::simt
