// What the selection kernels serve, and which calls each fast path handles. Every list names its
// bits, so a tensor or setting that is left out takes the general path or is refused.
#pragma once

#include "moe_router/kit/served.hpp"

namespace moe_router::simt {

// These matter only once the weights are known, and kit::Batch's own steps apply them.
constexpr moer_uses kStoreUses = MOER_USE_PLACEMENT | MOER_USE_LOGICAL_IDS | MOER_USE_PACKED |
                                 MOER_USE_EXPERT_LOAD | MOER_USE_I64_IDS | MOER_USE_EXPERT_MAP |
                                 MOER_USE_DROPPED_WEIGHT | MOER_USE_REPLICA_OFFSET;

constexpr moer_uses kBiasUses = MOER_USE_BIAS_INDEX | MOER_USE_IMAGE_BIAS;
constexpr moer_uses kPaddingUses = MOER_USE_NUM_VALID_TOKENS | MOER_USE_PADDING_MASK;
constexpr moer_uses kGivenIdsUses =
    MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE | MOER_USE_FORCED_MASK;

// These are done with before a token is routed.
constexpr moer_uses kLogitsUses =
    MOER_USE_HIDDEN_STATES | MOER_USE_GATE_IN_PLACE | MOER_USE_LOGITS_OUT;

constexpr kit::Served kSelectServes{
    kLogitsUses | kPaddingUses | kGivenIdsUses | kStoreUses | MOER_USE_EXPERT_SCALE | kBiasUses,
    MOER_SETTINGS_1_0 | MOER_SETTING_BIAS_ON_LOGITS | MOER_SETTING_SHARED_SIGMOID |
        MOER_SETTING_SHARED_JOINT | MOER_SETTING_ZERO_EPSILON | MOER_SETTING_SPARSEMIXER};

// The kernels that are compiled for one Kind of call.
constexpr kit::Served kKindsHandle{kLogitsUses | kPaddingUses | kStoreUses};

// The path that stores k weights and k i32 ids, and nothing else.
constexpr moer_uses kPlainStoresHandle = kLogitsUses | kPaddingUses | kGivenIdsUses | kBiasUses;

}  // namespace moe_router::simt
