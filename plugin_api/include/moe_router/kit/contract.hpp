// Each operation, with a row for each of its tensors. Views, checks, `uses`, output shapes, and the
// tables of the command, the conformance suite and the Python binding all follow from the rows.
#pragma once

#include "moe_router/kit/dispatch_batch.hpp"
#include "moe_router/kit/experts_batch.hpp"
#include "moe_router/kit/operations.hpp"
#include "moe_router/kit/route_batch.hpp"
#include "moe_router/kit/rows.hpp"

namespace moe_router::kit {

// What is said of each operation:
//   Flat        the value that its kernel takes
//   kUse        the bits that a call needs; those after ABI 1.0 are the operation's own
//   kUseName    its name in `uses:`
//   kWorkspace  the slot that sizes its workspace
#define MOER_OPERATION(name, flat, use, use_name, workspace)            \
  using Args = moer_##name##_args;                                      \
  using Flat = flat;                                                    \
  using Row = TensorRow<Args>;                                          \
  static constexpr const char* kName = #name;                           \
  static constexpr const char* kArgsName = "moer_" #name "_args";       \
  static constexpr auto kSlot = &moer_plugin::name;                     \
  static constexpr moer_uses kUse = use;                                \
  static constexpr const char* kUseName = use_name;                     \
  static constexpr WorkspaceSlot kWorkspace = WorkspaceSlot::workspace; \
  template <class Backend>                                              \
  static void run(const Backend& backend, const Args& args) {           \
    backend.name(args);                                                 \
  }                                                                     \
  template <class Backend>                                              \
  static auto need(const Backend& backend, const Args& args) {          \
    return backend.name##_workspace(args);                              \
  }

struct NoViews {};

// A member of a struct, with its name in messages.
template <class Struct, class Type>
struct Named {
  const char* name;
  Type Struct::*member;
};

inline constexpr std::array<Named<moer_projection, moer_stack>, 4> kProjectionParts{{
    {"weight", &moer_projection::weight},
    {"scales", &moer_projection::scales},
    {"bias", &moer_projection::bias},
    {"multiplier", &moer_projection::multiplier},
}};

// A tensor has one name: in the argument struct, in the flat value, and in messages.
#define MOER_VIEWED(name, ...) \
  Row { #name, &Args::name, &Flat::name, __VA_ARGS__ }
#define MOER_UNVIEWED(name, ...) \
  Row { #name, &Args::name, nullptr, __VA_ARGS__ }

// clang-format off
template <>
struct Operation<moer_route_args> {
  MOER_OPERATION(route, Batch, 0, "", kRoute)
  static constexpr std::array kTensors{
    MOER_VIEWED(logits, Role::kInput, kFloat, Dim::kTokens, Dim::kLogits)
        .excluding("hidden_states"),
    MOER_UNVIEWED(gate_weight, Role::kInput, kFloat, Dim::kLogits, Dim::kHidden)
        .under(MOER_USE_GATE_IN_PLACE).needing("hidden_states"),
    MOER_UNVIEWED(gate_bias, Role::kInput, kFloat, Dim::kLogits)
        .under(MOER_USE_GATE_IN_PLACE).needing("gate_weight"),
    MOER_UNVIEWED(hidden_states, Role::kInput, kFloat, Dim::kTokens, Dim::kHidden)
        .under(MOER_USE_HIDDEN_STATES),
    MOER_VIEWED(correction_bias, Role::kInput, kFloat, Dim::kExperts).stacked("bias_index"),
    MOER_VIEWED(bias_index, Role::kInput, kIndex, Dim::kTokens)
        .under(MOER_USE_BIAS_INDEX).needing("correction_bias"),
    MOER_VIEWED(image_bias, Role::kInput, kFloat, Dim::kExperts)
        .under(MOER_USE_IMAGE_BIAS).needing("image_range"),
    MOER_VIEWED(image_range, Role::kInput, kIndex, Dim::kTwo)
        .under(MOER_USE_IMAGE_BIAS).needing("bias_index"),
    MOER_VIEWED(expert_scale, Role::kInput, kFloat, Dim::kExperts).under(MOER_USE_EXPERT_SCALE),
    MOER_VIEWED(forced_ids, Role::kInput, kIndex, Dim::kTokens, Dim::kPicks)
        .under(MOER_USE_FORCED_IDS)
        .excluding("token_ids", "token_to_experts", "a token table (token_ids, token_to_experts)"),
    MOER_VIEWED(token_ids, Role::kInput, kIndex, Dim::kTokens)
        .under(MOER_USE_TOKEN_TABLE).needing("token_to_experts"),
    MOER_VIEWED(token_to_experts, Role::kInput, kIndex, Dim::kVocabulary, Dim::kPicks)
        .under(MOER_USE_TOKEN_TABLE).needing("token_ids"),
    MOER_VIEWED(forced_mask, Role::kInput, only(MOER_BOOL), Dim::kTokens)
        .under(MOER_USE_FORCED_MASK).needing("forced_ids", "token_ids"),
    MOER_VIEWED(logical_to_physical, Role::kInput, kIndex, Dim::kExperts, Dim::kReplicas)
        .under(MOER_USE_PLACEMENT).needing("replica_count"),
    MOER_VIEWED(replica_count, Role::kInput, kIndex, Dim::kExperts)
        .under(MOER_USE_PLACEMENT).needing("logical_to_physical"),
    MOER_VIEWED(replica_offset, Role::kInput, kIndex, Dim::kOne)
        .under(MOER_USE_REPLICA_OFFSET).needing("logical_to_physical"),
    MOER_VIEWED(num_valid_tokens, Role::kInput, kIndex, Dim::kOne)
        .under(MOER_USE_NUM_VALID_TOKENS).excluding("padding_mask"),
    MOER_VIEWED(padding_mask, Role::kInput, only(MOER_BOOL), Dim::kTokens)
        .under(MOER_USE_PADDING_MASK),
    MOER_VIEWED(expert_map, Role::kInput, kIndex, Dim::kIds).under(MOER_USE_EXPERT_MAP),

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
    MOER_VIEWED(dropped_weight, Role::kOutput, only(MOER_F32), Dim::kTokens)
        .under(MOER_USE_DROPPED_WEIGHT).needing("expert_map"),
  };
};

template <>
struct Operation<moer_logits_args> {
  MOER_OPERATION(logits, NoViews, MOER_USE_HIDDEN_STATES | MOER_USE_GATE_LOGITS, "gate_logits",
                 kRoute)
  static constexpr std::array kTensors{
    MOER_UNVIEWED(gate_weight, Role::kInput, kFloat, Dim::kLogits, Dim::kHidden)
        .under(MOER_USE_GATE_IN_PLACE).needing("hidden_states"),
    MOER_UNVIEWED(gate_bias, Role::kInput, kFloat, Dim::kLogits)
        .under(MOER_USE_GATE_IN_PLACE).needing("gate_weight"),
    MOER_UNVIEWED(hidden_states, Role::kInput, kFloat, Dim::kTokens, Dim::kHidden).always(),

    MOER_UNVIEWED(logits_out, Role::kOutput, only(MOER_F32), Dim::kTokens, Dim::kLogits).always(),
  };
};

template <>
struct Operation<moer_plan_args> {
  MOER_OPERATION(plan, PlanBatch, MOER_USE_PLAN, "plan", kPlan)
  static constexpr std::array kTensors{
    MOER_VIEWED(ids, Role::kInput, kIndex, Dim::kTokens, Dim::kWidth).always(),
    MOER_VIEWED(expert_map, Role::kInput, kIndex, Dim::kMapSize),

    MOER_VIEWED(counts, Role::kOutput, only(MOER_I32), Dim::kPlanExperts),
    MOER_VIEWED(offsets, Role::kOutput, only(MOER_I32), Dim::kRunEdges),
    MOER_VIEWED(sorted_slots, Role::kOutput, only(MOER_I32), Dim::kRows),
    MOER_VIEWED(slot_rows, Role::kOutput, only(MOER_I32), Dim::kTokens, Dim::kWidth),
    MOER_VIEWED(block_experts, Role::kOutput, only(MOER_I32), Dim::kBlocks),
    MOER_VIEWED(num_padded, Role::kOutput, only(MOER_I32), Dim::kOne),
    MOER_VIEWED(num_empty_blocks, Role::kOutput, only(MOER_I32), Dim::kOne)
        .under(MOER_USE_NUM_EMPTY_BLOCKS),
  };
};

template <>
struct Operation<moer_permute_args> {
  MOER_OPERATION(permute, PermuteBatch, MOER_USE_PERMUTE, "permute", kNone)
  static constexpr std::array kTensors{
    MOER_VIEWED(hidden_states, Role::kInput, kFloat, Dim::kTokens, Dim::kColumns).always(),
    MOER_VIEWED(sorted_slots, Role::kInput, only(MOER_I32), Dim::kRows).always(),
    MOER_VIEWED(num_padded, Role::kInput, only(MOER_I32), Dim::kOne),

    MOER_VIEWED(rows, Role::kOutput, kFloat, Dim::kRows, Dim::kColumns).always(),
  };
};

template <>
struct Operation<moer_combine_args> {
  MOER_OPERATION(combine, CombineBatch, MOER_USE_COMBINE, "combine", kNone)
  static constexpr std::array kTensors{
    MOER_VIEWED(expert_outputs, Role::kInput, kFloat, Dim::kRows, Dim::kColumns).always(),
    MOER_VIEWED(slot_rows, Role::kInput, only(MOER_I32), Dim::kTokens, Dim::kWidth).always(),
    MOER_VIEWED(weights, Role::kInput, kFloat, Dim::kTokens, Dim::kWidth).always(),
    MOER_VIEWED(offsets, Role::kInput, only(MOER_I32), Dim::kRunEdges).always(),

    MOER_VIEWED(output, Role::kOutput, kFloat, Dim::kTokens, Dim::kColumns).always(),
  };
};

template <>
struct Operation<moer_experts_args> {
  MOER_OPERATION(experts, ExpertsBatch, MOER_USE_EXPERTS, "experts", kCall)
  static constexpr std::array kTensors{
    MOER_VIEWED(hidden_states, Role::kInput, kFloat, Dim::kTokens, Dim::kColumns).always(),
    MOER_VIEWED(ids, Role::kInput, kIndex, Dim::kTokens, Dim::kWidth).always(),
    MOER_VIEWED(weights, Role::kInput, kFloat, Dim::kTokens, Dim::kWidth).always(),
    MOER_VIEWED(expert_map, Role::kInput, kIndex, Dim::kMapSize),

    MOER_VIEWED(output, Role::kOutput, kFloat, Dim::kTokens, Dim::kColumns).always(),
  };
  static constexpr std::array<Named<Args, const moer_projection*>, 3> kProjections{{
    {"gate_proj", &Args::gate_proj}, {"up_proj", &Args::up_proj}, {"down_proj", &Args::down_proj},
  }};
};
// clang-format on

#undef MOER_OPERATION
#undef MOER_VIEWED
#undef MOER_UNVIEWED

// Each number counts the struct's 8-byte words that are no tensors, struct_size included.
static_assert(rows_cover<moer_route_args>(6) && rows_cover<moer_logits_args>(6) &&
              rows_cover<moer_plan_args>(8) && rows_cover<moer_permute_args>(4) &&
              rows_cover<moer_combine_args>(3) && rows_cover<moer_experts_args>(11));

template <class Args>
concept HasProjections = requires {
  Operation<Args>::kProjections;
};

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
