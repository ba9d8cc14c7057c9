// Reading and writing floats of any type, one at a time or as the widest vector that a thread has.
#pragma once

#include <type_traits>

#include "gpu/block.hpp"
#include "moe_router/kit/dtypes.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::simt {

static_assert(kit::kFloat == (kit::only(MOER_F32) | kit::only(MOER_BF16) | kit::only(MOER_F16)),
              "the kernels tell floats apart by the functions below, so add the new type to each");

// Calls visit(type), where type.value is `dtype` as a constant.
template <class Visit>
MOER_DEVICE void with_float_type(moer_dtype dtype, Visit visit) {
  if (dtype == MOER_BF16) {
    visit(std::integral_constant<moer_dtype, MOER_BF16>{});
  } else if (dtype == MOER_F16) {
    visit(std::integral_constant<moer_dtype, MOER_F16>{});
  } else {
    visit(std::integral_constant<moer_dtype, MOER_F32>{});
  }
}

// Calls visit(elements) with the view's data as uint32_t* or uint16_t*. A warp waits at the first
// use of what it has loaded, so `visit` starts several loads, and `widen` is applied afterwards.
template <class Visit>
MOER_DEVICE void with_elements(const kit::View& view, Visit visit) {
  if (view.dtype == MOER_F32) {
    visit(static_cast<uint32_t*>(view.data));
  } else {
    visit(static_cast<uint16_t*>(view.data));
  }
}

MOER_DEVICE uint32_t load_bits(const kit::View& view, int64_t row, int64_t column = 0) {
  uint32_t bits = 0;
  with_elements(view, [&](auto* from) { bits = from[row * view.stride + column]; });
  return bits;
}

MOER_DEVICE void* start_of_row(const kit::View& matrix, int64_t row) {
  void* start = nullptr;
  with_elements(matrix, [&](auto* elements) { start = elements + row * matrix.stride; });
  return start;
}

// The float whose stored bits these are.
MOER_DEVICE float widen(moer_dtype dtype, uint32_t bits) {
  if (dtype == MOER_F16) return kit::from_f16(static_cast<uint16_t>(bits));
  return kit::float_of(bits * (dtype == MOER_BF16 ? 1U << 16 : 1U));
}

// The same with one branch for all.
template <int kCount>
MOER_DEVICE void widen(moer_dtype dtype, const uint32_t (&bits)[kCount], float (&values)[kCount]) {
  if (dtype == MOER_F16) {
    unrolled<kCount>([&](int i) { values[i] = widen(MOER_F16, bits[i]); });
  } else {
    unrolled<kCount>([&](int i) { values[i] = widen(dtype, bits[i]); });
  }
}

// Loads every `stride`-th element, as far as there are `count`, and leaves the rest 0. The branch
// keeps ptxas from saving registers by using the first before it has loaded the last.
template <class Element, int kCount>
MOER_DEVICE void load_together(const Element* from, int stride, int count, Element (&to)[kCount]) {
  if (count >= kCount) {
    unrolled<kCount>([&](int i) { to[i] = from[int64_t{i} * stride]; });
  } else {
    unrolled<kCount>([&](int i) { to[i] = i < count ? from[int64_t{i} * stride] : Element{}; });
  }
}

constexpr int kVectorBytes = 16;

struct alignas(kVectorBytes) [[gnu::may_alias]] Vector {
  uint32_t words[kVectorBytes / 4];
};

// Element `index` of a vector of this type.
template <moer_dtype kDtype>
MOER_DEVICE float element_of(const Vector& vector, int index) {
  if constexpr (kDtype == MOER_F32) {
    return kit::float_of(vector.words[index]);
  } else if constexpr (kDtype == MOER_BF16) {
    const uint32_t pair = vector.words[index / 2];
    return kit::float_of(index % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    static_assert(kDtype == MOER_F16);
    return kit::from_f16(static_cast<uint16_t>(vector.words[index / 2] >> (index % 2 * 16)));
  }
}

// Rounds to nearest even. The element must be 0 before.
template <moer_dtype kDtype>
MOER_DEVICE void set_element(Vector& vector, int index, float value) {
  if constexpr (kDtype == MOER_F32) {
    vector.words[index] = kit::bits_of(value);
  } else {
    static_assert(kDtype == MOER_BF16 || kDtype == MOER_F16);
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
    return {view.from_row(first), count, columns};
  }
};

// A vector counts as one column.
inline Matrix matrix_of(const moer_tensor& tensor) {
  return {kit::view_of(&tensor), tensor.shape[0], tensor.rank == 2 ? tensor.shape[1] : 1};
}

}  // namespace moe_router::simt
