#include "checkpoint/tensor.hpp"

#include <algorithm>
#include <new>

#include "moe_router/kit/dtypes.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::checkpoint {

std::optional<uint64_t> byte_size(int element_size, const Shape& shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  int64_t size = element_size;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return std::nullopt;
  }
  return size;
}

Tensor zeros(moer_dtype dtype, const Shape& shape) {
  const std::optional<uint64_t> size = byte_size(kit::size_of(dtype), shape);
  if (!size) throw std::bad_alloc();
  return {dtype, shape, std::vector<std::byte>(*size)};
}

std::optional<moer_dtype> dtype_named(std::string_view name) {
  for (const kit::DtypeRow& row : kit::kDtypes) {
    if (row.safetensors == name && kit::holds(kit::kTensorTypes, row.dtype)) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace moe_router::checkpoint
