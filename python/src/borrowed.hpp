// An array as the ABI's vector or matrix.
#pragma once

#include "arrays.hpp"
#include "moe_router/kit/rows.hpp"

namespace moe_router::python {

// What the binding must know of a tensor's row in the contract.
struct Wanted {
  const char* name;
  kit::Role role = kit::Role::kInput;
  bool is_matrix = false;
  bool per_token = false;
};

template <class Args>
constexpr Wanted wanted_by(const kit::TensorRow<Args>& row) {
  return {row.name, row.role, row.is_matrix(), row.rows == kit::Dim::kTokens};
}

// The dimensions that a call's tensors have in the place of T, such as [batch, position].
class TokenShape {
 public:
  // A flat [T] agrees with any shape; the host compares the counts.
  void meet(const char* name, const Extents& shape, bool holds_values);
  // The outputs follow the first tensor of values, or else the first of indices.
  [[nodiscard]] const Extents& of_outputs() const { return chosen_; }

 private:
  Extents chosen_;
  bool from_values_ = false;
  Extents nested_;
  const char* nested_in_ = nullptr;
};

class Borrowed {
 public:
  // The result lives as long as this object and the array. It is a copy only if the ABI can't
  // describe the array's layout. An output's buffer is refused then, and counts start from new
  // zeros, as they do for i64.
  const moer_tensor* take(const Arrays& arrays, nb::handle array, const Wanted& wanted,
                          TokenShape* tokens = nullptr);
  // A new array, whose rows have the given shape. `columns` is absent for a vector.
  const moer_tensor* make(const Arrays& arrays, moer_dtype dtype, const Extents& rows,
                          std::optional<int64_t> columns);
  const moer_tensor* make_counts(const Arrays& arrays, const Extents& shape);

  // The new array or the copy, if there is one.
  [[nodiscard]] nb::handle owned() const { return owned_; }

 private:
  moer_tensor tensor_;
  nb::object owned_;
};

}  // namespace moe_router::python
