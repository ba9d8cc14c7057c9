#pragma once

#include "context.hpp"

namespace moe_router::cuda {

// Throws unless the device of the current context computes the host's bits. It leaves the caller's
// streams alone, even one that is capturing a graph.
void require_exact_arithmetic(const Gpu& gpu);

}  // namespace moe_router::cuda
