#include "checkpoint/tensor.hpp"

#include <algorithm>
#include <array>
#include <new>

#include "moe_router/kit/floats.hpp"

namespace moe_router::checkpoint {
namespace {

constexpr std::array<std::pair<moer_dtype, std::string_view>, 6> kDtypes{{{MOER_F32, "F32"},
                                                                          {MOER_BF16, "BF16"},
                                                                          {MOER_F16, "F16"},
                                                                          {MOER_I32, "I32"},
                                                                          {MOER_I64, "I64"},
                                                                          {MOER_BOOL, "BOOL"}}};

}  // namespace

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

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

std::string_view dtype_name(moer_dtype dtype) {
  for (const auto& [known, name] : kDtypes) {
    if (known == dtype) return name;
  }
  return "unknown";
}

std::optional<moer_dtype> dtype_named(std::string_view name) {
  for (const auto& [dtype, known] : kDtypes) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

}  // namespace moe_router::checkpoint
