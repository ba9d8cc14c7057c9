// The list of operations. The kit's table, the host's checks and entry points, the C++ API, the
// Python binding and the conformance suite all follow it. contract.hpp describes each entry.
#pragma once

#include "moe_router/plugin.h"

// An entry NAME stands for the struct moer_NAME_args, the slot and the backend's method NAME, and
// the host's function moer_NAME.
#define MOER_FOR_EACH_OPERATION(X) X(route) X(logits) X(plan) X(permute) X(combine) X(experts)

namespace moe_router::kit {

// Calls visit(Args{}) for each operation, until one returns true.
template <class Visit>
constexpr bool any_operation(const Visit& visit) {
#define MOER_VISIT(name) visit(moer_##name##_args{}) ||
  return MOER_FOR_EACH_OPERATION(MOER_VISIT) false;
#undef MOER_VISIT
}

template <class Visit>
constexpr void for_each_operation(const Visit& visit) {
  any_operation([&](const auto& blank) { return visit(blank), false; });
}

}  // namespace moe_router::kit
