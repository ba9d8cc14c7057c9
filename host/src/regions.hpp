// Checks where a tensor lies. A check that passes is a few inlined comparisons.
#pragma once

#include <bit>
#include <cstdint>

#include "moe_router/kit/dtypes.hpp"

namespace moe_router {

// The bytes from a tensor's first element to the end of its last.
struct Region {
  uintptr_t begin;
  uintptr_t end;
  const moer_tensor* tensor;  // NULL if every byte between them is used
  const char* name;
};

MOER_INLINE bool meet(const Region& one, const Region& other) {
  return one.begin < other.end && other.begin < one.end;
}

[[noreturn, gnu::cold]] void refuse_stride(const char* name, int64_t stride, int64_t width);
[[noreturn, gnu::cold]] void refuse_extent(const char* name, const moer_tensor& tensor);
[[noreturn, gnu::cold]] void refuse_data(const char* name, const void* data, uint64_t alignment);

// Throws if two regions whose ranges meet share a byte. They need not: rows may interleave.
[[gnu::cold]] void check_interleaved(const Region& output, const Region& other);

// The size of an element whose type is one of `dtypes`: a constant, if they are one type.
MOER_INLINE uint64_t element_size(moer_dtype dtype, kit::Dtypes dtypes) {
  return kit::size_of((dtypes & (dtypes - 1)) == 0 ? std::countr_zero(dtypes) : dtype);
}

// Checks the stride and address of a tensor whose type and shape are right.
MOER_INLINE Region region_of(const char* name, const moer_tensor& tensor, kit::Dtypes dtypes) {
  const int64_t height = tensor.shape[0];
  const int64_t width = tensor.rank == 2 ? tensor.shape[1] : 1;
  if (height == 0 || width == 0) return {0, 0, &tensor, name};

  int64_t elements = width;
  if (height > 1) {
    if (tensor.row_stride < width) refuse_stride(name, tensor.row_stride, width);
    if (__builtin_mul_overflow(height - 1, tensor.row_stride, &elements) ||
        __builtin_add_overflow(elements, width, &elements)) {
      refuse_extent(name, tensor);
    }
  }
  const uint64_t size = element_size(tensor.dtype, dtypes);
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t end = begin + static_cast<uintptr_t>(elements) * size;
  if (elements > INT64_MAX / 8 || end < begin) refuse_extent(name, tensor);
  if (begin == 0 || (begin & (size - 1)) != 0) refuse_data(name, tensor.data, size);
  return {begin, end, &tensor, name};
}

}  // namespace moe_router
