// Rounding counts and sizes up.
#pragma once

#include <type_traits>

namespace moe_router::kit {

template <class Integer>
constexpr Integer divide_up(Integer count, std::type_identity_t<Integer> unit) {
  return (count + unit - 1) / unit;
}

template <class Integer>
constexpr Integer round_up(Integer count, std::type_identity_t<Integer> unit) {
  return divide_up(count, unit) * unit;
}

}  // namespace moe_router::kit
