// The contract's tensors, a row each. Views, checks, `uses`, output shapes, and the tables of the
// command, the conformance suite and the Python binding all follow from the rows.
#pragma once

#include "moe_router/kit/route_batch.hpp"
#include "moe_router/kit/rows.hpp"

namespace moe_router::kit {

template <>
struct FlatOf<moer_route_args> {
  using Type = Batch;
};

// A tensor has one name: in the argument struct, in the flat value, and in messages.
#define MOER_VIEWED(name, ...) \
  Row { #name, &Args::name, &Row::Flat::name, __VA_ARGS__ }
#define MOER_UNVIEWED(name, ...) \
  Row { #name, &Args::name, nullptr, __VA_ARGS__ }

// clang-format off
template <>
struct Operation<moer_route_args> {
  using Args = moer_route_args;
  using Row = TensorRow<Args>;
  static constexpr const char* kName = "moer_route_args";
  static constexpr moer_uses kUse = 0;
  static constexpr std::array kTensors{
    MOER_VIEWED(logits, Role::kInput, kFloat, Dim::kTokens, Dim::kLogits)
        .excluding("hidden_states"),
    MOER_UNVIEWED(hidden_states, Role::kInput, kFloat, Dim::kTokens, Dim::kHidden)
        .under(MOER_USE_HIDDEN_STATES),
    MOER_VIEWED(correction_bias, Role::kInput, kFloat, Dim::kExperts),
    MOER_VIEWED(expert_scale, Role::kInput, kFloat, Dim::kExperts).under(MOER_USE_EXPERT_SCALE),
    MOER_VIEWED(forced_ids, Role::kInput, kIndex, Dim::kTokens, Dim::kPicks)
        .under(MOER_USE_FORCED_IDS)
        .excluding("token_ids", "token_to_experts", "a token table (token_ids, token_to_experts)"),
    MOER_VIEWED(token_ids, Role::kInput, kIndex, Dim::kTokens)
        .under(MOER_USE_TOKEN_TABLE).needing("token_to_experts"),
    MOER_VIEWED(token_to_experts, Role::kInput, kIndex, Dim::kVocabulary, Dim::kPicks)
        .under(MOER_USE_TOKEN_TABLE).needing("token_ids"),
    MOER_VIEWED(logical_to_physical, Role::kInput, kIndex, Dim::kExperts, Dim::kReplicas)
        .under(MOER_USE_PLACEMENT).needing("replica_count"),
    MOER_VIEWED(replica_count, Role::kInput, kIndex, Dim::kExperts)
        .under(MOER_USE_PLACEMENT).needing("logical_to_physical"),
    MOER_VIEWED(num_valid_tokens, Role::kInput, kIndex, Dim::kOne)
        .under(MOER_USE_NUM_VALID_TOKENS).excluding("padding_mask"),
    MOER_VIEWED(padding_mask, Role::kInput, only(MOER_BOOL), Dim::kTokens)
        .under(MOER_USE_PADDING_MASK),

    MOER_VIEWED(weights, Role::kOutput, only(MOER_F32), Dim::kTokens, Dim::kSlots).always(),
    MOER_VIEWED(ids, Role::kOutput, kIndex, Dim::kTokens, Dim::kSlots).always(),
    MOER_VIEWED(logical_ids, Role::kOutput, only(MOER_I32), Dim::kTokens, Dim::kPicks)
        .under(MOER_USE_LOGICAL_IDS),
    MOER_VIEWED(packed, Role::kOutput, only(MOER_I32), Dim::kTokens, Dim::kSlots)
        .under(MOER_USE_PACKED),
    MOER_VIEWED(expert_load, Role::kCounts, only(MOER_I32), Dim::kPhysical)
        .under(MOER_USE_EXPERT_LOAD),
    MOER_UNVIEWED(logits_out, Role::kOutput, only(MOER_F32), Dim::kTokens, Dim::kLogits)
        .under(MOER_USE_LOGITS_OUT).needing("hidden_states"),
  };
};
// clang-format on

#undef MOER_VIEWED
#undef MOER_UNVIEWED

// The other fields: struct_size, gate, workspace, workspace_size, stream and pool.
static_assert(rows_cover<moer_route_args>(6));

inline constexpr const auto& kRouteTensors = Operation<moer_route_args>::kTensors;

// The use bits that a call needs.
template <class Args>
inline MOER_ROW_VISITOR moer_uses uses_of(const Args& args) {
  moer_uses uses = Operation<Args>::kUse;
  all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    if (args.*at.kRow.member != nullptr) uses |= at.kRow.use;
    return true;
  });
  if constexpr (std::is_same_v<Args, moer_route_args>) {
    if (args.ids != nullptr && args.ids->dtype == MOER_I64) uses |= MOER_USE_I64_IDS;
  }
  return uses;
}

}  // namespace moe_router::kit
