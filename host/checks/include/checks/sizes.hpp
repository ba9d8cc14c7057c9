// The sizes of one call's dimensions, which its tensors must agree on.
#pragma once

#include "checks/refusals.hpp"

// Checks are inlined, so that a row's fields fold into them.
#define MOER_CHECK inline MOER_ROW_VISITOR

namespace moe_router::checks {

class Sizes {
 public:
  MOER_CHECK explicit Sizes(const moer_routing& routing) : routing_(routing) {
    fixed_.fill(kAnySize);
  }

  // kAnySize until something fixes it.
  [[nodiscard]] MOER_CHECK int64_t operator[](Dim dim) const {
    return dim < Dim::kTokens ? extent(dim, routing_) : fixed_[at(dim)];
  }
  MOER_CHECK void fix(Dim dim, int64_t size) {
    if (dim >= Dim::kTokens) fixed_[at(dim)] = size;
  }

  // Checks a tensor's type and shape, and takes from it the sizes that were still open.
  MOER_CHECK void check(const char* name, const moer_tensor& tensor, Dtypes dtypes, Dim rows,
                        Dim columns = Dim::kNone) {
    if (!holds(dtypes, tensor.dtype)) refuse_dtype(name, tensor.dtype, dtypes);
    const bool matrix = columns != Dim::kNone;
    if (tensor.rank != (matrix ? 2 : 1) || !fits(tensor.shape[0], rows) ||
        (matrix && !fits(tensor.shape[1], columns))) {
      refuse_shape(name, tensor, wanted(rows), wanted(columns));
    }
    fix(rows, tensor.shape[0]);
    if (matrix) fix(columns, tensor.shape[1]);
  }

 private:
  static constexpr size_t at(Dim dim) {
    return static_cast<size_t>(dim) - static_cast<size_t>(Dim::kTokens);
  }
  [[nodiscard]] MOER_CHECK bool fits(int64_t size, Dim dim) const {
    const int64_t known = (*this)[dim];
    return dim >= Dim::kTokens && known == kAnySize ? size >= 0 : size == known;
  }
  [[nodiscard]] MOER_CHECK Extent wanted(Dim dim) const {
    const int64_t size = (*this)[dim];
    return {dim == Dim::kHidden && size != kAnySize ? "gate_weight's H" : letter(dim, routing_),
            size};
  }

  const moer_routing& routing_;
  std::array<int64_t, static_cast<size_t>(Dim::kCount) - static_cast<size_t>(Dim::kTokens)> fixed_;
};

}  // namespace moe_router::checks
