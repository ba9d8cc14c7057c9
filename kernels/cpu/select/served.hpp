// What the selection kernel serves, and what its fast paths handle of that.
#pragma once

#include "moe_router/kit/batch.hpp"
#include "moe_router/kit/served.hpp"

namespace moe_router::simd {

// With these alone, ids and weights are copied out whole. Any other goes slot by slot.
constexpr moer_uses kCopiedUses =
    MOER_USE_EXPERT_SCALE | MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE | MOER_USE_PLACEMENT |
    MOER_USE_NUM_VALID_TOKENS | MOER_USE_PADDING_MASK | MOER_USE_LOGICAL_IDS |
    MOER_USE_EXPERT_LOAD | MOER_USE_REPLICA_OFFSET | MOER_USE_BIAS_INDEX | MOER_USE_IMAGE_BIAS |
    MOER_USE_FORCED_MASK | MOER_USE_I64_IDS;

// With these alone, rows may be screened. Any other takes every expert's exact key.
constexpr kit::Served kScreened{
    kCopiedUses | MOER_USE_PACKED | MOER_USE_EXPERT_MAP | MOER_USE_DROPPED_WEIGHT,
    MOER_SETTINGS_1_0 | MOER_SETTING_SHARED_SIGMOID | MOER_SETTING_SHARED_JOINT |
        MOER_SETTING_ZERO_EPSILON};

// The host refuses what is not named here.
constexpr kit::Served kServes =
    kScreened | kit::Served{0, MOER_SETTING_BIAS_ON_LOGITS | MOER_SETTING_SPARSEMIXER};

// Whether the call passes nothing but kUses. It looks only at the tensors that kUses leaves out.
template <moer_uses kUses>
MOER_INLINE bool passes_only(const kit::Batch& batch) {
  constexpr moer_uses kOthers = kServes.uses & ~kUses;
  static_assert((kOthers & MOER_USE_I64_IDS) == 0, "that is a type, with no row to look at");
  return kit::all_rows<moer_route_args>([&](auto at) MOER_ROW_VISITOR {
    if constexpr ((decltype(at)::kRow.use & kOthers) != 0) return !(batch.*at.kRow.view);
    return true;
  });
}

}  // namespace moe_router::simd
