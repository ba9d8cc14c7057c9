#include "judge/difference.hpp"

#include <algorithm>
#include <cmath>

namespace moe_router::conformance {
namespace {

std::string element(const Tensor& tensor, int64_t row, int64_t column) {
  if (!kit::holds(kit::kFloat, tensor.dtype)) return std::to_string(tensor.integer(row, column));
  const float number = tensor.number(row, column);
  if (!std::isnan(number)) return to_text(number);
  return "the NaN with bits " + std::to_string(tensor.bits(row, column));
}

}  // namespace

std::string mismatch(const char* name, const Tensor& got, int64_t row, int64_t column,
                     const std::string& wanted) {
  const std::string index =
      std::to_string(row) + (got.rank == 2 ? ", " + std::to_string(column) : "");
  const auto untouched = Tensor::vector(got.dtype, 1);
  const bool written = got.bits(row, column) != untouched.bits(0);
  return std::string(name) + "[" + index + "] " +
         (written ? "is " + element(got, row, column) : "was not written") + ", wanted " + wanted;
}

std::string row_difference(const char* name, const Tensor& got, const Tensor& want, int64_t row) {
  if (got.columns == 0 || std::ranges::equal(got.row_bytes(row), want.row_bytes(row))) return {};
  int64_t column = 0;
  while (got.bits(row, column) == want.bits(row, column)) ++column;
  return mismatch(name, got, row, column, element(want, row, column));
}

std::string difference(const char* name, const Tensor& got, const Tensor& want) {
  if (got.bytes == want.bytes) return {};
  std::string found;
  for (int64_t row = 0; row < got.rows && found.empty(); ++row) {
    found = row_difference(name, got, want, row);
  }
  return found;
}

}  // namespace moe_router::conformance
