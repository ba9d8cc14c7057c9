// Division by a multiplication, where a GPU would take twenty instructions.
#pragma once

#include "moe_router/kit/floats.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

// Exact while the dividend times the divisor is below 2^31.
struct Divisor {
  int32_t value;
  uint32_t reciprocal;

  static Divisor of(int64_t value) {
    return {static_cast<int32_t>(value),
            static_cast<uint32_t>(kit::divide_up(int64_t{1} << 31, value))};
  }

  [[nodiscard]] MOER_INLINE int quotient(int dividend) const {
    return static_cast<int>(uint64_t{2U * dividend} * reciprocal >> 32);
  }
  [[nodiscard]] MOER_INLINE int remainder(int dividend) const {
    return dividend - quotient(dividend) * value;
  }
};

}  // namespace moe_router::simt
