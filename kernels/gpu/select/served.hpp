// What the selection kernels serve, and which calls each fast path handles. Every list names its
// bits, so a tensor or setting that is left out takes the general path or is refused.
#pragma once

#include "moe_router/kit/served.hpp"

namespace moe_router::simt {

// These matter only once the weights are known, and kit::Batch's own steps apply them.
constexpr moer_uses kStoreUses = MOER_USE_PLACEMENT | MOER_USE_LOGICAL_IDS | MOER_USE_PACKED |
                                 MOER_USE_EXPERT_LOAD | MOER_USE_I64_IDS | MOER_USE_REPLICA_OFFSET;

constexpr moer_uses kPaddingUses = MOER_USE_NUM_VALID_TOKENS | MOER_USE_PADDING_MASK;

constexpr kit::Served kSelectServes{kStoreUses | kPaddingUses | MOER_USE_LOGITS_OUT |
                                    MOER_USE_EXPERT_SCALE | MOER_USE_FORCED_IDS |
                                    MOER_USE_TOKEN_TABLE};

// The kernels that are compiled for one Kind of call.
constexpr kit::Served kKindsHandle{kStoreUses | kPaddingUses | MOER_USE_HIDDEN_STATES};

// The path that stores k weights and k i32 ids, and nothing else.
constexpr moer_uses kPlainStoresHandle =
    MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT | MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE;

}  // namespace moe_router::simt
