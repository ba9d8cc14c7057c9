#pragma once

#include "context.hpp"

namespace moe_router::cuda {

// Throws unless the device of the current context computes the host's bits. It waits only for a
// stream of its own.
void require_exact_arithmetic(const Gpu& gpu);

}  // namespace moe_router::cuda
