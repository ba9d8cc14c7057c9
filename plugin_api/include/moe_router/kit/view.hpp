// A tensor as a kernel takes it, in host and device code.
#pragma once

#include "moe_router/kit/floats.hpp"

namespace moe_router::kit {

// The id of a slot that holds no expert, until it is stored.
constexpr int32_t kNoExpert = -1;

// A tensor without its shape. An absent or empty tensor has no data.
struct View {
  // The types that its methods know. The contract gives no other tensor a view.
  static constexpr Dtypes kTypes = only(MOER_F32) | only(MOER_BF16) | only(MOER_F16) |
                                   only(MOER_I32) | only(MOER_I64) | only(MOER_BOOL);

  void* data = nullptr;
  int64_t stride = 0;
  moer_dtype dtype = 0;

  MOER_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  [[nodiscard]] MOER_INLINE Element* row(int64_t index) const {
    return static_cast<Element*>(data) + index * stride;
  }

  [[nodiscard]] MOER_INLINE View from_row(int64_t index) const {
    return {static_cast<char*>(data) + index * stride * size_of(dtype), stride, dtype};
  }

  // A row of a matrix, as a vector.
  [[nodiscard]] MOER_INLINE View vector_at(int64_t index) const {
    return {from_row(index).data, 1, dtype};
  }

  // NaN unless the type is one of kFloat.
  [[nodiscard]] MOER_INLINE float number(int64_t index, int64_t column = 0) const {
    if (dtype == MOER_F32) return row<float>(index)[column];
    if (dtype == MOER_BF16) return from_bf16(row<uint16_t>(index)[column]);
    return dtype == MOER_F16 ? from_f16(row<uint16_t>(index)[column]) : float_of(kNanBits);
  }

  MOER_INLINE void set_number(int64_t index, int64_t column, float value) const {
    if (dtype == MOER_F32) {
      row<float>(index)[column] = value;
    } else if (dtype == MOER_BF16) {
      row<uint16_t>(index)[column] = to_bf16(value);
    } else if (dtype == MOER_F16) {
      row<uint16_t>(index)[column] = to_f16(value);
    }
  }

  [[nodiscard]] MOER_INLINE int64_t integer(int64_t index, int64_t column = 0) const {
    return dtype == MOER_I32 ? row<int32_t>(index)[column] : row<int64_t>(index)[column];
  }
};

// The expert among `num_experts` that an id stands for, or kNoExpert. `map_size` is -1 without a
// map.
MOER_INLINE int32_t local_expert(int64_t id, const View& map, int64_t map_size,
                                 int32_t num_experts) {
  if (map_size >= 0) id = id >= 0 && id < map_size ? map.integer(id) : kNoExpert;
  return id >= 0 && id < num_experts ? static_cast<int32_t>(id) : kNoExpert;
}

inline View view_of(const moer_tensor* tensor) {
  return tensor == nullptr ? View{} : View{tensor->data, tensor->row_stride, tensor->dtype};
}

}  // namespace moe_router::kit
