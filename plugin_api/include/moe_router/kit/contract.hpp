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
// clang-format off
#define MOER_ROW(id, flat, is, types, down, across, ...)                                 \
  Row{.name = #id, .member = &Args::id, .view = flat, .role = Role::is, .dtypes = types, \
      .rows = Dim::down, .columns = Dim::across, __VA_ARGS__}
#define MOER_VIEWED(name, ...) MOER_ROW(name, &Flat::name, __VA_ARGS__)
#define MOER_UNVIEWED(name, ...) MOER_ROW(name, nullptr, __VA_ARGS__)

template <>
struct Operation<moer_route_args> {
  MOER_OPERATION(route, Batch, 0, "", kRoute)
  static constexpr std::array kTensors{
    MOER_VIEWED(logits, kInput, kFloat, kTokens, kLogits, .excludes = {"hidden_states", ""}),
    MOER_UNVIEWED(gate_weight, kInput, kFloat, kLogits, kHidden,
        .use = MOER_USE_GATE_IN_PLACE, .needs = {"hidden_states", ""}),
    MOER_UNVIEWED(gate_bias, kInput, kFloat, kLogits, kNone,
        .use = MOER_USE_GATE_IN_PLACE, .needs = {"gate_weight", ""}),
    MOER_UNVIEWED(hidden_states, kInput, kFloat, kTokens, kHidden, .use = MOER_USE_HIDDEN_STATES),
    MOER_VIEWED(correction_bias, kInput, kFloat, kExperts, kNone, .stacked_by = "bias_index"),
    MOER_VIEWED(bias_index, kInput, kIndex, kTokens, kNone,
        .use = MOER_USE_BIAS_INDEX, .needs = {"correction_bias", ""}),
    MOER_VIEWED(image_bias, kInput, kFloat, kExperts, kNone,
        .use = MOER_USE_IMAGE_BIAS, .needs = {"image_range", ""}),
    MOER_VIEWED(image_range, kInput, kIndex, kTwo, kNone,
        .use = MOER_USE_IMAGE_BIAS, .needs = {"bias_index", ""}),
    MOER_VIEWED(expert_scale, kInput, kFloat, kExperts, kNone, .use = MOER_USE_EXPERT_SCALE),
    MOER_VIEWED(forced_ids, kInput, kIndex, kTokens, kPicks,
        .use = MOER_USE_FORCED_IDS, .excludes = {"token_ids", "token_to_experts"},
        .excluded_as = "a token table (token_ids, token_to_experts)"),
    MOER_VIEWED(token_ids, kInput, kIndex, kTokens, kNone,
        .use = MOER_USE_TOKEN_TABLE, .needs = {"token_to_experts", ""}),
    MOER_VIEWED(token_to_experts, kInput, kIndex, kVocabulary, kPicks,
        .use = MOER_USE_TOKEN_TABLE, .needs = {"token_ids", ""}),
    MOER_VIEWED(forced_mask, kInput, only(MOER_BOOL), kTokens, kNone,
        .use = MOER_USE_FORCED_MASK, .needs = {"forced_ids", "token_ids"}),
    MOER_VIEWED(logical_to_physical, kInput, kIndex, kExperts, kReplicas,
        .use = MOER_USE_PLACEMENT, .needs = {"replica_count", ""}),
    MOER_VIEWED(replica_count, kInput, kIndex, kExperts, kNone,
        .use = MOER_USE_PLACEMENT, .needs = {"logical_to_physical", ""}),
    MOER_VIEWED(replica_offset, kInput, kIndex, kOne, kNone,
        .use = MOER_USE_REPLICA_OFFSET, .needs = {"logical_to_physical", ""}),
    MOER_VIEWED(num_valid_tokens, kInput, kIndex, kOne, kNone,
        .use = MOER_USE_NUM_VALID_TOKENS, .excludes = {"padding_mask", ""}),
    MOER_VIEWED(padding_mask, kInput, only(MOER_BOOL), kTokens, kNone,
        .use = MOER_USE_PADDING_MASK),
    MOER_VIEWED(expert_map, kInput, kIndex, kIds, kNone, .use = MOER_USE_EXPERT_MAP),

    MOER_VIEWED(weights, kOutput, only(MOER_F32), kTokens, kSlots, .required = true),
    MOER_VIEWED(ids, kOutput, kIndex, kTokens, kSlots, .required = true),
    MOER_VIEWED(logical_ids, kOutput, only(MOER_I32), kTokens, kPicks, .use = MOER_USE_LOGICAL_IDS),
    MOER_VIEWED(packed, kOutput, only(MOER_I32), kTokens, kSlots, .use = MOER_USE_PACKED),
    MOER_VIEWED(expert_load, kCounts, only(MOER_I32), kPhysical, kNone,
        .use = MOER_USE_EXPERT_LOAD),
    MOER_UNVIEWED(logits_out, kOutput, only(MOER_F32), kTokens, kLogits,
        .use = MOER_USE_LOGITS_OUT, .needs = {"hidden_states", ""}),
    MOER_VIEWED(dropped_weight, kOutput, only(MOER_F32), kTokens, kNone,
        .use = MOER_USE_DROPPED_WEIGHT, .needs = {"expert_map", ""}),
  };
};

template <>
struct Operation<moer_logits_args> {
  MOER_OPERATION(logits, NoViews, MOER_USE_HIDDEN_STATES | MOER_USE_GATE_LOGITS, "gate_logits",
                 kRoute)
  static constexpr std::array kTensors{
    MOER_UNVIEWED(gate_weight, kInput, kFloat, kLogits, kHidden,
        .use = MOER_USE_GATE_IN_PLACE, .needs = {"hidden_states", ""}),
    MOER_UNVIEWED(gate_bias, kInput, kFloat, kLogits, kNone,
        .use = MOER_USE_GATE_IN_PLACE, .needs = {"gate_weight", ""}),
    MOER_UNVIEWED(hidden_states, kInput, kFloat, kTokens, kHidden, .required = true),

    MOER_UNVIEWED(logits_out, kOutput, only(MOER_F32), kTokens, kLogits, .required = true),
  };
};

template <>
struct Operation<moer_plan_args> {
  MOER_OPERATION(plan, PlanBatch, MOER_USE_PLAN, "plan", kPlan)
  static constexpr std::array kTensors{
    MOER_VIEWED(ids, kInput, kIndex, kTokens, kWidth, .required = true),
    MOER_VIEWED(expert_map, kInput, kIndex, kMapSize, kNone),

    MOER_VIEWED(counts, kOutput, only(MOER_I32), kPlanExperts, kNone),
    MOER_VIEWED(offsets, kOutput, only(MOER_I32), kRunEdges, kNone),
    MOER_VIEWED(sorted_slots, kOutput, only(MOER_I32), kRows, kNone),
    MOER_VIEWED(slot_rows, kOutput, only(MOER_I32), kTokens, kWidth),
    MOER_VIEWED(block_experts, kOutput, only(MOER_I32), kBlocks, kNone),
    MOER_VIEWED(num_padded, kOutput, only(MOER_I32), kOne, kNone),
    MOER_VIEWED(num_empty_blocks, kOutput, only(MOER_I32), kOne, kNone,
        .use = MOER_USE_NUM_EMPTY_BLOCKS),
  };
};

template <>
struct Operation<moer_permute_args> {
  MOER_OPERATION(permute, PermuteBatch, MOER_USE_PERMUTE, "permute", kNone)
  static constexpr std::array kTensors{
    MOER_VIEWED(hidden_states, kInput, kFloat, kTokens, kColumns, .required = true),
    MOER_VIEWED(sorted_slots, kInput, only(MOER_I32), kRows, kNone, .required = true),
    MOER_VIEWED(num_padded, kInput, only(MOER_I32), kOne, kNone),

    MOER_VIEWED(rows, kOutput, kFloat, kRows, kColumns, .required = true),
  };
};

template <>
struct Operation<moer_combine_args> {
  MOER_OPERATION(combine, CombineBatch, MOER_USE_COMBINE, "combine", kNone)
  static constexpr std::array kTensors{
    MOER_VIEWED(expert_outputs, kInput, kFloat, kRows, kColumns, .required = true),
    MOER_VIEWED(slot_rows, kInput, only(MOER_I32), kTokens, kWidth, .required = true),
    MOER_VIEWED(weights, kInput, kFloat, kTokens, kWidth, .required = true),
    MOER_VIEWED(offsets, kInput, only(MOER_I32), kRunEdges, kNone, .required = true),

    MOER_VIEWED(output, kOutput, kFloat, kTokens, kColumns, .required = true),
  };
};

template <>
struct Operation<moer_experts_args> {
  MOER_OPERATION(experts, ExpertsBatch, MOER_USE_EXPERTS, "experts", kCall)
  static constexpr std::array kTensors{
    MOER_VIEWED(hidden_states, kInput, kFloat, kTokens, kColumns, .required = true),
    MOER_VIEWED(ids, kInput, kIndex, kTokens, kWidth, .required = true),
    MOER_VIEWED(weights, kInput, kFloat, kTokens, kWidth, .required = true),
    MOER_VIEWED(expert_map, kInput, kIndex, kMapSize, kNone),

    MOER_VIEWED(output, kOutput, kFloat, kTokens, kColumns, .required = true),
  };
  static constexpr std::array<Named<Args, const moer_projection*>, 3> kProjections{{
    {"gate_proj", &Args::gate_proj}, {"up_proj", &Args::up_proj}, {"down_proj", &Args::down_proj},
  }};
};
// clang-format on

#undef MOER_OPERATION
#undef MOER_ROW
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
