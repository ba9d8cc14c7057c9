#include "borrowed.hpp"

#include "checks/refusals.hpp"

namespace moe_router::python {
namespace {

// The layout's first `row_axes` axes as one, or nothing if no single stride steps through them.
std::optional<moer_tensor> flattened(const Layout& layout, size_t row_axes) {
  const bool is_matrix = layout.shape.size() > row_axes;
  const int64_t width = is_matrix ? layout.shape[row_axes] : 1;
  int64_t rows = 1;
  int64_t stride = width;
  bool even = layout.native && (width == 1 || layout.strides[row_axes] == 1);
  for (size_t axis = row_axes; axis-- > 0;) {
    // The stride of a single element means nothing, and libraries leave any value there.
    if (layout.shape[axis] == 1) continue;
    if (rows == 1) stride = layout.strides[axis];
    even = even && layout.strides[axis] == stride * rows;
    rows *= layout.shape[axis];
  }
  if (rows * width == 0) {
    stride = width;
  } else if (!even || stride < width) {
    return std::nullopt;
  }
  return is_matrix ? matrix(layout.data, layout.dtype, rows, width, stride)
                   : vector(layout.data, layout.dtype, rows, stride);
}

// How many of the array's axes make the rows. A rank that is wrong but that the ABI can express
// is left to the host, which says what shape it wanted.
size_t count_row_axes(const Layout& layout, const Wanted& wanted) {
  const size_t rank = layout.shape.size();
  // A scalar passes as a vector of one, which is how engines keep their token counts.
  if (rank < 2) return rank;
  if (wanted.per_token) return wanted.is_matrix ? rank - 1 : rank;
  if (rank > 2) {
    refuse(wanted.name, "has shape " + layout.shape.text() + ", wanted " +
                            (wanted.is_matrix ? "a matrix" : "a vector"));
  }
  return 1;
}

}  // namespace

void TokenShape::meet(const char* name, const Extents& shape, bool holds_values) {
  if (chosen_.empty() || (holds_values && !from_values_)) {
    chosen_ = shape;
    from_values_ = holds_values;
  }
  if (shape.size() < 2) return;
  if (nested_in_ == nullptr) {
    nested_ = shape;
    nested_in_ = name;
  } else if (shape != nested_) {
    refuse(name, "has the leading dimensions " + shape.text() + ", wanted " + nested_.text() +
                     " like " + nested_in_);
  }
}

const moer_tensor* Borrowed::take(const Arrays& arrays, nb::handle array, const Wanted& wanted,
                                  TokenShape* tokens) {
  const char* name = wanted.name;
  const Layout layout = layout_of(arrays, array, name);
  if (layout.dtype <= 0) {
    refuse(name, "has type " + str_of(array.attr("dtype")) +
                     ", wanted float32, bfloat16 or float16 for values, int32 or int64 for "
                     "indices, and bool for a mask");
  }
  const size_t row_axes = count_row_axes(layout, wanted);
  if (wanted.per_token && tokens != nullptr) {
    Extents rows = layout.shape;
    rows.resize(row_axes);
    tokens->meet(name, rows,
                 wanted.role == kit::Role::kInput && kit::holds(kit::kFloat, layout.dtype));
  }
  if (wanted.role != kit::Role::kInput && !layout.writable) refuse(name, "is read-only");

  std::optional<moer_tensor> tensor = flattened(layout, row_axes);
  if (wanted.role == kit::Role::kCounts) {
    if (!kit::holds(kit::kIndex, layout.dtype))
      checks::refuse_dtype(name, layout.dtype, kit::kIndex);
    if (layout.shape.size() == 1 && layout.shape[0] > 1 && layout.strides[0] == 0) {
      refuse(name, "has a stride of 0, wanted a place for each count");
    }
    if (!tensor || layout.dtype != MOER_I32) {
      if (layout.shape.size() > 1)
        refuse(name, "has shape " + layout.shape.text() + ", wanted a vector");
      return make_counts(arrays, layout.shape);
    }
  }
  if (!tensor) {
    if (wanted.role == kit::Role::kOutput) {
      refuse(name, "can't be written in place with shape " + layout.shape.text() + " and strides " +
                       layout.strides.text() +
                       ", wanted plain values in evenly spaced rows of adjacent elements");
    }
    owned_ = arrays.perform([&] { return arrays.compact(array); });
    tensor = flattened(arrays.layout(owned_, name), row_axes);
    if (!tensor) throw OpaqueTensor(name);
  }
  tensor_ = *tensor;
  if (wanted.role == kit::Role::kOutput) arrays.expect_writing(tensor_);
  return &tensor_;
}

const moer_tensor* Borrowed::make(const Arrays& arrays, moer_dtype dtype, const Extents& rows,
                                  std::optional<int64_t> columns) {
  Extents shape = rows;
  if (columns) shape.push_back(*columns);
  Allocation made = parking_at_exit([&] { return arrays.empty(shape, dtype); });
  owned_ = std::move(made.array);
  tensor_ = columns ? matrix(made.data, dtype, rows.product(), *columns)
                    : vector(made.data, dtype, rows.product());
  arrays.expect_writing(tensor_);
  return &tensor_;
}

const moer_tensor* Borrowed::make_counts(const Arrays& arrays, const Extents& shape) {
  make(arrays, MOER_I32, {shape.product()}, std::nullopt);
  if (!owned_.is_none()) arrays.perform([&] { owned_[nb::ellipsis()] = 0; });
  return &tensor_;
}

}  // namespace moe_router::python
