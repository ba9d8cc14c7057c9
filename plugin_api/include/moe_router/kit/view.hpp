// A tensor as a kernel takes it, in host and device code.
#pragma once

#include "moe_router/kit/floats.hpp"

namespace moe_router::kit {

// The id of a slot that holds no expert, until it is stored.
constexpr int32_t kNoExpert = -1;

// A tensor without its shape. An absent or empty tensor has no data.
struct View {
  void* data = nullptr;
  int64_t stride = 0;
  moer_dtype dtype = 0;

  MOER_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  [[nodiscard]] MOER_INLINE Element* row(int64_t index) const {
    return static_cast<Element*>(data) + index * stride;
  }

  // A row of a matrix, as a vector.
  [[nodiscard]] MOER_INLINE View vector_at(int64_t index) const {
    return {static_cast<char*>(data) + index * stride * size_of(dtype), 1, dtype};
  }

  [[nodiscard]] MOER_INLINE float number(int64_t index, int64_t column = 0) const {
    if (dtype == MOER_F32) return row<float>(index)[column];
    const uint16_t bits = row<uint16_t>(index)[column];
    return dtype == MOER_BF16 ? from_bf16(bits) : from_f16(bits);
  }

  [[nodiscard]] MOER_INLINE int64_t integer(int64_t index, int64_t column = 0) const {
    return dtype == MOER_I32 ? row<int32_t>(index)[column] : row<int64_t>(index)[column];
  }
};

inline View view_of(const moer_tensor* tensor) {
  return tensor == nullptr ? View{} : View{tensor->data, tensor->row_stride, tensor->dtype};
}

}  // namespace moe_router::kit
