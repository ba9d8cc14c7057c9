// What a backend with its own exp and its own order of sums may do differently.
#pragma once

#include "reference/route.hpp"

namespace moe_router::conformance {

// How far a score or a weight of this row may lie from the reference's, as a share of it.
double relative_tolerance(const moer_routing& routing, const ScoredRow& row);

// Whether rounding could change this row's picks or their order.
bool rounding_decides(const moer_routing& routing, const ScoredRow& row);

// Whether some rounding gives these picks. Experts with equal inputs tie under every rounding.
bool rounding_explains(const moer_routing& routing, const ScoredRow& row,
                       const std::vector<int32_t>& picks);

}  // namespace moe_router::conformance
