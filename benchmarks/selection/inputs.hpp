// The inputs that selection is timed on.
#pragma once

#include "cases/case.hpp"

namespace moe_router::bench {

enum class Kind { kUsual, kEqualKeys, kAscendingKeys, kNanRows, kCloseBias };

// kPoolRows rows of logits, and a correction bias if the model has one.
conformance::Inputs make_inputs(const moer_routing& routing, moer_dtype dtype, Kind kind);

}  // namespace moe_router::bench
