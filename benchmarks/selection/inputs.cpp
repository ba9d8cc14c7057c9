#include "inputs.hpp"

#include <limits>

#include "cases/typical.hpp"
#include "driver/rotation.hpp"

namespace moe_router::bench {
namespace {

using conformance::Tensor;

// Gives every row the same values.
template <class Value>
void fill(Tensor& tensor, Value of_expert) {
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t expert = 0; expert < tensor.columns; ++expert) {
      tensor.set_number(row, expert, of_expert(static_cast<float>(expert)));
    }
  }
}

}  // namespace

conformance::Inputs make_inputs(const moer_routing& routing, moer_dtype dtype, Kind kind) {
  conformance::Inputs in =
      conformance::typical_case(1, routing, {conformance::kPoolRows, dtype}).in;
  Tensor& logits = in["logits"];
  Tensor& bias = in["correction_bias"];
  conformance::Random random(2);
  const auto experts = static_cast<float>(routing.num_experts);
  switch (kind) {
    case Kind::kUsual: break;
    case Kind::kEqualKeys: fill(logits, [](float) { return 0.3F; }); break;
    case Kind::kAscendingKeys: fill(logits, [&](float e) { return 8 * e / experts - 4; }); break;
    case Kind::kNanRows:
      fill(logits, [](float) { return std::numeric_limits<float>::quiet_NaN(); });
      break;
    case Kind::kCloseBias: bias = conformance::normal(random, bias, 0.1F, 7); break;
  }
  if (kind == Kind::kEqualKeys || kind == Kind::kAscendingKeys)
    fill(bias, [](float) { return 0.0F; });
  return in;
}

}  // namespace moe_router::bench
