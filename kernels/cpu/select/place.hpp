// Placement (EPLB) for a tile's picks.
#pragma once

#include "moe_router/kit/batch.hpp"

namespace moe_router::simd {

// Replaces the logical ids of `count` rows, `stride` apart, with physical ones.
void place(const kit::Batch& batch, const int64_t* tokens, int count, int32_t* ids, int stride);

}  // namespace moe_router::simd
