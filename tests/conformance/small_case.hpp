// Cases small enough to work out by hand.
#pragma once

#include <vector>

#include "cases/typical.hpp"

namespace moe_router::conformance {

using Rows = std::vector<std::vector<double>>;

inline Tensor matrix_of(moer_dtype dtype, const Rows& rows) {
  Tensor tensor = Tensor::matrix(dtype, std::ssize(rows), std::ssize(rows[0]));
  for (int64_t i = 0; i < tensor.rows * tensor.columns; ++i) {
    const auto [row, column] = std::div(i, tensor.columns);
    if (kit::holds(kit::kFloat, dtype)) {
      tensor.set_number(row, column, static_cast<float>(rows[row][column]));
    } else {
      tensor.set_integer(row, column, static_cast<int64_t>(rows[row][column]));
    }
  }
  return tensor;
}

inline Tensor vector_of(moer_dtype dtype, const std::vector<double>& values) {
  Tensor tensor = Tensor::vector(dtype, std::ssize(values));
  tensor.bytes = matrix_of(dtype, {values}).bytes;
  return tensor;
}

// Its logits are the scores, so that weights can be read off them.
inline Case small_case(const Rows& logits, int top_k, int shared = 0) {
  Case test{.routing = plain_routing(static_cast<int>(logits[0].size()), top_k, MOER_SCORING_NONE)};
  test.routing.num_fused_shared_experts = shared;
  test.in["logits"] = matrix_of(MOER_F32, logits);
  test.out["weights"] = Tensor::matrix(MOER_F32, std::ssize(logits), top_k + shared);
  test.out["ids"] = Tensor::matrix(MOER_I32, std::ssize(logits), top_k + shared);
  return test;
}

inline void add_bias(Case& test, const std::vector<double>& bias) {
  test.routing.use_correction_bias = 1;
  test.in["correction_bias"] = vector_of(MOER_F32, bias);
}

}  // namespace moe_router::conformance
