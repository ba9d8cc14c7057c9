// Judges routes that are not the reference's bits.
#pragma once

#include "cases/case.hpp"

namespace moe_router::conformance {

// What rounding can't explain, or nothing. It follows the backend's picks wherever rounding
// explains them.
std::string fault_beyond_rounding(const Case& test, const Tensor& logits, const Outputs& got);

}  // namespace moe_router::conformance
