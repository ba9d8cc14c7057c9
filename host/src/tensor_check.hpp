// Checks one tensor. A check that passes is a few inlined comparisons; messages are out of line.
#pragma once

#include <cstdint>

#include "moe_router/kit/floats.hpp"

namespace moe_router {

// A set of moer_dtype values.
using Dtypes = uint32_t;
constexpr Dtypes only(moer_dtype dtype) { return 1U << dtype; }
constexpr Dtypes kFloat = only(MOER_F32) | only(MOER_BF16) | only(MOER_F16);
constexpr Dtypes kIndex = only(MOER_I32) | only(MOER_I64);

// One dimension of a wanted shape, with its letter in docs/routing.md.
struct Extent {
  static constexpr int64_t kAny = -1;
  const char* letter = nullptr;
  int64_t size = kAny;
};

// The bytes from a tensor's first element to the end of its last.
struct Region {
  uintptr_t begin;
  uintptr_t end;
  const moer_tensor* tensor;  // NULL if every byte between them is used
  const char* name;
};

[[noreturn, gnu::cold]] void refuse_dtype(const char* name, moer_dtype found, Dtypes wanted);
[[noreturn, gnu::cold]] void refuse_shape(const char* name, const moer_tensor& tensor, Extent rows,
                                          Extent columns);
[[noreturn, gnu::cold]] void refuse_stride(const char* name, int64_t stride, int64_t width);
[[noreturn, gnu::cold]] void refuse_extent(const char* name, const moer_tensor& tensor);
[[noreturn, gnu::cold]] void refuse_data(const char* name, const void* data, uint64_t alignment);

// Throws if two regions whose ranges meet share a byte. They need not: rows may interleave.
[[gnu::cold]] void check_interleaved(const Region& output, const Region& other);

MOER_INLINE bool fits(int64_t size, Extent wanted) {
  return wanted.size == Extent::kAny ? size >= 0 : size == wanted.size;
}

// log2 of the element size, for one of `dtypes`. It folds to a constant or one comparison.
MOER_INLINE int element_shift(moer_dtype dtype, Dtypes dtypes) {
  if (dtypes == only(MOER_BOOL)) return 0;
  if ((dtypes & only(MOER_BF16)) != 0 && dtype != MOER_F32) return 1;
  return (dtypes & only(MOER_I64)) != 0 && dtype == MOER_I64 ? 3 : 2;
}

// Without `columns`, a vector is wanted. The tensor's struct_size must be this release's.
MOER_INLINE Region check_tensor(const char* name, const moer_tensor& tensor, Dtypes dtypes,
                                Extent rows, Extent columns = {}) {
  if (static_cast<uint32_t>(tensor.dtype) >= 32 || (dtypes >> tensor.dtype & 1) == 0) {
    refuse_dtype(name, tensor.dtype, dtypes);
  }
  const bool matrix = columns.letter != nullptr;
  if (tensor.rank != (matrix ? 2 : 1) || !fits(tensor.shape[0], rows) ||
      (matrix && !fits(tensor.shape[1], columns))) {
    refuse_shape(name, tensor, rows, columns);
  }
  const int64_t height = tensor.shape[0];
  const int64_t width = matrix ? tensor.shape[1] : 1;
  if (height == 0 || width == 0) return {0, 0, &tensor, name};

  int64_t elements = width;
  if (height > 1) {
    if (tensor.row_stride < width) refuse_stride(name, tensor.row_stride, width);
    if (__builtin_mul_overflow(height - 1, tensor.row_stride, &elements) ||
        __builtin_add_overflow(elements, width, &elements)) {
      refuse_extent(name, tensor);
    }
  }
  const int shift = element_shift(tensor.dtype, dtypes);
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t end = begin + (static_cast<uintptr_t>(elements) << shift);
  if (elements > INT64_MAX / 8 || end < begin) refuse_extent(name, tensor);
  const uint64_t alignment = uint64_t{1} << shift;
  if (begin == 0 || (begin & (alignment - 1)) != 0) refuse_data(name, tensor.data, alignment);
  return {begin, end, &tensor, name};
}

}  // namespace moe_router
