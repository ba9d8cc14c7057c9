// Random routing settings.
#pragma once

#include "cases/random.hpp"
#include "moe_router/types.h"

namespace moe_router::conformance {

// Valid settings from the whole of the limits, most often a real model's or at a vector's edge.
// They need no more than `allowed`.
moer_routing random_settings(Random& random, moer_settings allowed);

}  // namespace moe_router::conformance
