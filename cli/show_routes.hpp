#pragma once

#include "tensors.hpp"

namespace moe_router::cli {

// Prints the first routes, the start of each extra output, and a histogram of the expert load.
void show_routes(const moer_routing& routing, const conformance::Outputs& outputs);

}  // namespace moe_router::cli
