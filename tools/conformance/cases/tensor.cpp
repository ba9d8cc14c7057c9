#include "cases/tensor.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "moe_router/kit/dtypes.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::conformance {

static_assert(std::endian::native == std::endian::little, "elements are the low bytes of a word");

Tensor Tensor::matrix(moer_dtype dtype, int64_t rows, int64_t columns, int64_t gap) {
  const int64_t elements = rows == 0 ? 0 : rows * (columns + gap) - gap;
  return {dtype,
          2,
          rows,
          columns,
          columns + gap,
          Edge::kEndsAtGuard,
          std::vector<unsigned char>(elements * kit::size_of(dtype), kCanary)};
}

Tensor Tensor::vector(moer_dtype dtype, int64_t size, int64_t gap) {
  Tensor made = matrix(dtype, size, 1, gap);
  made.rank = 1;
  return made;
}

uint64_t Tensor::bits(int64_t row, int64_t column) const {
  const int size = kit::size_of(dtype);
  const unsigned char* first = &bytes[(row * stride + column) * size];
  uint64_t word = 0;
  for (int i = size; i-- > 0;) word = word << 8 | first[i];
  return word;
}

float Tensor::number(int64_t row, int64_t column) const {
  const auto word = static_cast<uint32_t>(bits(row, column));
  if (dtype == MOER_F32) return kit::float_of(word);
  return dtype == MOER_BF16 ? kit::from_bf16(word) : kit::from_f16(word);
}

int64_t Tensor::integer(int64_t row, int64_t column) const {
  const uint64_t word = bits(row, column);
  return dtype == MOER_I32 ? static_cast<int32_t>(word) : static_cast<int64_t>(word);
}

std::vector<float> Tensor::numbers() const {
  std::vector<float> all;
  all.reserve(rows * columns);
  for_each([&](int64_t row, int64_t column) { all.push_back(number(row, column)); });
  return all;
}

std::span<const unsigned char> Tensor::row_bytes(int64_t row) const {
  return std::span(bytes).subspan(row * stride * kit::size_of(dtype),
                                  columns * kit::size_of(dtype));
}

void Tensor::set_row(int64_t row, std::span<const unsigned char> from) {
  std::ranges::copy(from, bytes.begin() + row * stride * kit::size_of(dtype));
}

void Tensor::set_bits(int64_t row, int64_t column, uint64_t value) {
  const int size = kit::size_of(dtype);
  std::memcpy(&bytes[(row * stride + column) * size], &value, size);
}

void Tensor::set_number(int64_t row, int64_t column, float value) {
  if (dtype == MOER_F32) return set_bits(row, column, kit::bits_of(value));
  set_bits(row, column, dtype == MOER_BF16 ? kit::to_bf16(value) : kit::to_f16(value));
}

void Tensor::set_integer(int64_t row, int64_t column, int64_t value) {
  set_bits(row, column, static_cast<uint64_t>(value));
}

bool Tensor::gaps_hold_canaries() const {
  const int64_t size = kit::size_of(dtype);
  for (int64_t row = 1; row < rows && stride > columns; ++row) {
    const auto end = bytes.begin() + row * stride * size;
    const auto gap = (stride - columns) * size;
    if (std::count(end - gap, end, kCanary) != gap) return false;
  }
  return true;
}

moer_tensor Tensor::view(void* data) const {
  return {sizeof(moer_tensor), data, dtype, rank, {rows, rank == 2 ? columns : 0}, stride};
}

std::string Tensor::describe() const {
  if (!*this) return "absent";
  std::string text = std::string(kit::dtype_row(dtype).name) + "[" + std::to_string(rows);
  if (rank == 2) text += ", " + std::to_string(columns);
  return text + (stride == columns ? "]" : "] stride " + std::to_string(stride));
}

}  // namespace moe_router::conformance
