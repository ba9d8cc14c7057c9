// Changes to the usual inputs that may slow a selection kernel down.
#pragma once

#include <limits>

#include "cases/case.hpp"

namespace moe_router::bench {

using conformance::Tensor;

struct HardInput {
  const char* name;
  void (*change)(Tensor& logits, Tensor& bias);
  bool needs_bias = false;
  moer_dtype dtype = MOER_BF16;
};

// Replaces each value by of(value, column).
template <class Value>
void change_each(Tensor& tensor, Value of) {
  tensor.for_each([&](int64_t row, int64_t column) {
    tensor.set_number(row, column, of(tensor.number(row, column), static_cast<float>(column)));
  });
}

inline void stretch(Tensor& tensor, float offset, float factor) {
  change_each(tensor, [&](float value, float) { return offset + factor * value; });
}

inline constexpr std::array kHardInputs{
    HardInput{"logits of N(-8, 3)", [](Tensor& logits, Tensor&) { stretch(logits, -8, 3); }},
    HardInput{"logits of N(-80, 5)", [](Tensor& logits, Tensor&) { stretch(logits, -80, 5); }},
    HardInput{"logits of N(20, 5), which saturate",
              [](Tensor& logits, Tensor&) { stretch(logits, 20, 5); }},
    HardInput{"a bias of N(7, 0.1)", [](Tensor&, Tensor& bias) { stretch(bias, 7, 2); }, true},
    HardInput{"f32 that is widened bf16",
              [](Tensor& logits, Tensor&) {
                change_each(logits, [](float z, float) { return kit::from_bf16(kit::to_bf16(z)); });
              },
              false, MOER_F32},
    HardInput{"rows of NaN",
              [](Tensor& logits, Tensor&) {
                stretch(logits, std::numeric_limits<float>::quiet_NaN(), 0);
              }},
    HardInput{"ascending logits, and a bias of 0",
              [](Tensor& logits, Tensor& bias) {
                const auto experts = static_cast<float>(logits.columns);
                change_each(logits, [&](float, float expert) { return 8 * expert / experts - 4; });
                stretch(bias, 0, 0);
              }},
    HardInput{"equal logits, and a bias of 0",
              [](Tensor& logits, Tensor& bias) {
                stretch(logits, 0.3F, 0);
                stretch(bias, 0, 0);
              }},
};

}  // namespace moe_router::bench
