// An experts' projection that owns its memory.
#pragma once

#include <array>

#include "cases/random.hpp"
#include "cases/tensor.hpp"
#include "moe_router/kit/experts_tables.hpp"

namespace moe_router::conformance {

using Axes = std::array<int64_t, 3>;

struct Stack {
  int32_t rank = 0;  // 0: the stack is absent
  Axes shape{};      // 1 past the rank
  Axes strides{};
  int64_t origin = 0;  // where in `memory` the first element is, which negative strides move
  Tensor memory = {};  // a vector, from the lowest element to the highest

  // Every byte starts as 0xFF, which is NaN in each type that has one.
  static Stack strided(moer_dtype dtype, int32_t rank, Axes shape, Axes strides);
  static Stack dense(moer_dtype dtype, int32_t rank, Axes shape);

  explicit operator bool() const { return rank != 0; }
  [[nodiscard]] int64_t index(int64_t expert, int64_t output = 0, int64_t input = 0) const {
    return origin + expert * strides[0] + output * strides[1] + input * strides[2];
  }
  // The ABI's view of a copy of `memory` at `data`.
  [[nodiscard]] moer_stack view(const void* data) const;
  [[nodiscard]] std::string describe() const;
};

struct Projection {
  std::array<Stack, 4> parts;  // in the order of kit::kProjectionParts
  std::array<int64_t, 2> block{};

  Stack& weight() { return parts[0]; }
  Stack& scales() { return parts[1]; }
  Stack& bias() { return parts[2]; }
  Stack& multiplier() { return parts[3]; }
  [[nodiscard]] const Stack& weight() const { return parts[0]; }
  [[nodiscard]] const Stack& scales() const { return parts[1]; }
  [[nodiscard]] const Stack& bias() const { return parts[2]; }
  [[nodiscard]] const Stack& multiplier() const { return parts[3]; }

  explicit operator bool() const { return static_cast<bool>(weight()); }
  [[nodiscard]] int64_t inputs() const;  // K, in values
  [[nodiscard]] std::string describe() const;
};

// Dense, without a bias, and still without values.
Projection dense_projection(const kit::WeightFormat& format, int64_t experts, int64_t outputs,
                            int64_t inputs);

// Draws one expert's values, such that inputs of N(0, 1) give outputs of about that spread. Each
// block gets a scale of its own, and signed scales get both signs.
void fill_expert(Random& random, Projection& projection, int64_t expert);

}  // namespace moe_router::conformance
