#pragma once

#include "tensors.hpp"

namespace moe_router::cli {

// Prints the first routes, the start of each extra output, and a histogram of the expert load.
void show_routes(const moer_routing& routing, const conformance::Outputs& outputs);

// Prints how full the plan is, and the start of each of its tensors.
void show_plan(int64_t block_size, const conformance::Plan& plan);

}  // namespace moe_router::cli
