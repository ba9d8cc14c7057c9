// The tensors and settings that CPU selection handles.
#pragma once

#include "moe_router/kit/served.hpp"

namespace moe_router::simd {

constexpr kit::Served kServes{MOER_USE_EXPERT_SCALE | MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE |
                                  MOER_USE_PLACEMENT | MOER_USE_NUM_VALID_TOKENS |
                                  MOER_USE_PADDING_MASK | MOER_USE_LOGICAL_IDS | MOER_USE_PACKED |
                                  MOER_USE_EXPERT_LOAD | MOER_USE_I64_IDS,
                              MOER_SETTINGS_1_0};

}  // namespace moe_router::simd
