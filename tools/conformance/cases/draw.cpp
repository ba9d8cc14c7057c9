#include "cases/draw.hpp"

#include <algorithm>
#include <limits>

namespace moe_router::conformance {

// Backends keep their fastest path for dense tensors, so those get their share.
Draw::Draw(Random& random) : random_(random), strided_(random.one_of({0, 0, 30, 100})) {}

moer_dtype Draw::float_type() {
  return random_.one_of({MOER_F32, MOER_F32, MOER_BF16, MOER_BF16, MOER_F16});
}

moer_dtype Draw::index_type() { return random_.one_of({MOER_I32, MOER_I64}); }

Tensor Draw::matrix(moer_dtype dtype, int64_t rows, int64_t columns) {
  const bool has_gaps = random_.percent(strided_) && columns > 0;
  const int64_t gap = has_gaps ? random_.up_to(std::min<int64_t>(40, 3 * columns)) : 0;
  Tensor tensor = Tensor::matrix(dtype, rows, columns, gap);
  tensor.edge = random_.one_of({Edge::kEndsAtGuard, Edge::kEndsAtGuard, Edge::kEndsAtGuard,
                                Edge::kStartsAtGuard, Edge::kAligned, Edge::kElementAligned});
  return tensor;
}

Tensor Draw::vector(moer_dtype dtype, int64_t size) {
  Tensor tensor = matrix(dtype, size, 1);
  tensor.rank = 1;
  return tensor;
}

Tensor Draw::laid_out(const Tensor& tensor) {
  if (!tensor) return tensor;
  Tensor copy = matrix(tensor.dtype, tensor.rows, tensor.columns);
  copy.rank = tensor.rank;
  for (int64_t row = 0; row < tensor.rows; ++row) copy.set_row(row, tensor.row_bytes(row));
  return copy;
}

Tensor Draw::with_indices(Tensor tensor, int64_t low, int64_t high) {
  tensor.for_each([&](int64_t row, int64_t column) {
    tensor.set_integer(row, column, random_.between(low, high));
  });
  return with_strays(std::move(tensor), low, high);
}

Tensor Draw::with_strays(Tensor tensor, int64_t low, int64_t high) {
  const int strays = random_.one_of({0, 0, 3, 20, 70});
  tensor.for_each([&](int64_t row, int64_t column) {
    if (strays == 0 || !random_.percent(strays)) return;
    tensor.set_integer(row, column, stray_index(tensor.dtype, low, high));
  });
  return tensor;
}

Tensor Draw::mask(int64_t size) {
  Tensor tensor = vector(MOER_BOOL, size);
  const int marked = random_.one_of({0, 10, 30, 50, 90, 100});
  for (int64_t row = 0; row < size; ++row) {
    tensor.set_bits(row, 0, random_.percent(marked) ? random_.one_of({1, 1, 2, 128, 255}) : 0);
  }
  return tensor;
}

// Outside low..high: by one, by the type's whole range, or only in the bits above 16 or 32.
int64_t Draw::stray_index(moer_dtype dtype, int64_t low, int64_t high) {
  const bool wide = dtype == MOER_I64;
  const int64_t largest =
      wide ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int32_t>::max();
  const int64_t wrap = std::max(int64_t{1} << (wide ? 32 : 16), 2 * (high + 1));
  const int64_t inside = random_.between(low, high);
  return random_.one_of<int64_t>(
      {low - 1, -1, high + 1, largest, -largest - 1, inside + wrap, inside - wrap});
}

}  // namespace moe_router::conformance
