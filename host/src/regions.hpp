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

constexpr kit::Dtypes types_of_size(int size) {
  kit::Dtypes dtypes = 0;
  for (const kit::DtypeRow& row : kit::kDtypes)
    dtypes |= row.size == size ? kit::only(row.dtype) : 0;
  return dtypes;
}

// log2 of the size of an element whose type is one of `dtypes`. For a row's types it folds to a
// constant or one comparison.
template <int kShift = 3>
MOER_INLINE int element_shift(moer_dtype dtype, kit::Dtypes dtypes) {
  constexpr kit::Dtypes kOfThisSize = types_of_size(1 << kShift);
  const kit::Dtypes these = dtypes & kOfThisSize;
  const bool is_one_of_these =
      std::has_single_bit(these) ? dtype == std::countr_zero(these) : kit::holds(these, dtype);
  if constexpr (kShift > 0) {
    if (these != dtypes && !is_one_of_these)
      return element_shift<kShift - 1>(dtype, dtypes & ~these);
  }
  return kShift;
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
  const int shift = element_shift(tensor.dtype, dtypes);
  const uint64_t size = uint64_t{1} << shift;
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t end = begin + (static_cast<uintptr_t>(elements) << shift);
  if (elements > INT64_MAX / 8 || end < begin) refuse_extent(name, tensor);
  if (begin == 0 || (begin & (size - 1)) != 0) refuse_data(name, tensor.data, size);
  return {begin, end, &tensor, name};
}

}  // namespace moe_router
