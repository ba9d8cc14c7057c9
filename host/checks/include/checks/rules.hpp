// Each operation's rules that a row can't state: those on settings, on fields that are no tensors,
// and on sizes that have limits.
#pragma once

#include "checks/sizes.hpp"
#include "moe_router/kit/contract.hpp"

namespace moe_router::checks {

MOER_CHECK void check_range(const char* name, int64_t found, int64_t least,
                            int64_t most = INT64_MAX) {
  if (found < least || found > most) refuse_number(name, found, least, most);
}

MOER_CHECK void check_same_type(const char* name, const moer_tensor& tensor,
                                const moer_tensor& like) {
  if (tensor.dtype != like.dtype) refuse_dtype(name, tensor.dtype, only(like.dtype));
}

MOER_CHECK void check_hidden_size(int64_t hidden) {
  check_range("gate_weight: H", hidden, 1, MOER_MAX_HIDDEN_SIZE);
}

template <class Args>
MOER_CHECK void check_one_gate(const Args& args) {
  if (args.gate != nullptr) {
    if (args.gate_weight != nullptr || args.gate_bias != nullptr) {
      refuse_call("a prepared gate excludes gate_weight and gate_bias");
    }
  } else if (args.gate_weight == nullptr && args.gate_bias == nullptr) {
    refuse_call("hidden_states needs a gate: gate_weight, or one prepared from it");
  }
}

// N, which must fit the i32 that holds a slot's number.
MOER_CHECK int64_t count_slots(int64_t tokens, int64_t width) {
  int64_t slots = 0;
  if (__builtin_mul_overflow(tokens, width, &slots)) slots = INT64_MAX;
  check_range("the number of slots, T * W,", slots, 0, INT32_MAX);
  return slots;
}

// Checks a plan's settings, and returns L.
template <class Args>
MOER_CHECK int64_t plan_experts(const moer_routing& routing, const Args& args) {
  check_range("block_size", args.block_size, 1, MOER_MAX_BLOCK_SIZE);
  check_range("empty_slots", args.empty_slots, MOER_EMPTY_SLOTS_DROP, MOER_EMPTY_SLOTS_FIRST);
  const bool given = args.num_experts != 0;
  const int64_t experts = given ? args.num_experts : extent(Dim::kIds, routing);
  check_range(given ? "num_experts" : "num_experts, by default P + n,", experts, 1,
              MOER_MAX_PLAN_EXPERTS);
  return experts;
}

template <class Args>
MOER_CHECK PlanRows checked_plan_rows(int64_t slots, int64_t experts, const Args& args) {
  const PlanRows rows = plan_rows(slots, experts, args.block_size, args.empty_slots);
  check_range("the plan's number of rows, M,", rows.usual, 0, INT32_MAX);
  return rows;
}

// For the operations that have no such rules.
template <class Args>
MOER_CHECK void check_before_tensors(const moer_routing&, const Args&, Sizes&) {}

MOER_CHECK void check_before_tensors(const moer_routing& routing, const moer_route_args& args,
                                     Sizes&) {
  if (args.logits != nullptr) [[likely]] {
    if (args.hidden_states == nullptr && args.gate != nullptr) refuse_both("logits", "gate");
  } else if (args.hidden_states == nullptr) {
    refuse_call("the call has neither logits nor hidden_states");
  } else {
    check_one_gate(args);
  }
  if (args.correction_bias != nullptr) {
    if (routing.use_correction_bias == 0) {
      refuse_call("correction_bias is given, but use_correction_bias is false");
    }
  } else if (routing.use_correction_bias != 0) {
    const bool ids_are_given =
        args.forced_ids != nullptr || args.token_ids != nullptr || args.token_to_experts != nullptr;
    if (!ids_are_given || args.forced_mask != nullptr) {
      refuse_call("correction_bias is missing, but use_correction_bias is true");
    }
  }
}

MOER_CHECK void check_after_tensors(const moer_route_args& args, const Sizes& sizes) {
  if (args.gate_weight != nullptr) check_hidden_size(sizes[Dim::kHidden]);
  if (args.bias_index != nullptr) {
    check_range("correction_bias: the number of rows", sizes[Dim::kBiasRows], 1);
    if (args.image_range != nullptr && args.image_bias == nullptr) {
      refuse_call("image_range needs image_bias");
    }
  }
}

MOER_CHECK void check_before_tensors(const moer_routing&, const moer_logits_args& args, Sizes&) {
  check_one_gate(args);
}

MOER_CHECK void check_after_tensors(const moer_logits_args&, const Sizes& sizes) {
  check_hidden_size(sizes[Dim::kHidden]);
}

MOER_CHECK void check_before_tensors(const moer_routing& routing, const moer_plan_args& args,
                                     Sizes& sizes) {
  const int64_t experts = plan_experts(routing, args);
  sizes.fix(Dim::kPlanExperts, experts);
  sizes.fix(Dim::kRunEdges, experts + 1);
}

MOER_CHECK void check_after_tensors(const moer_plan_args& args, const Sizes& sizes) {
  const int64_t slots = count_slots(sizes[Dim::kTokens], sizes[Dim::kWidth]);
  const int64_t longest = checked_plan_rows(slots, sizes[Dim::kPlanExperts], args).longest;
  if (args.sorted_slots != nullptr) check_range("sorted_slots: length", sizes[Dim::kRows], longest);
  if (args.block_experts != nullptr) {
    check_range("block_experts: length", sizes[Dim::kBlocks], longest / args.block_size);
  }
}

MOER_CHECK void check_after_tensors(const moer_permute_args& args, const Sizes& sizes) {
  // A field left at 0 would make every row padding.
  const bool has_rows = sizes[Dim::kTokens] > 0 && sizes[Dim::kRows] > 0;
  check_range("slots_per_token", args.slots_per_token, has_rows ? 1 : 0);
  count_slots(sizes[Dim::kTokens], args.slots_per_token);
  check_same_type("rows", *args.rows, *args.hidden_states);
}

MOER_CHECK void check_after_tensors(const moer_combine_args& args, const Sizes& sizes) {
  count_slots(sizes[Dim::kTokens], sizes[Dim::kWidth]);
  check_range("offsets: length", sizes[Dim::kRunEdges], 2, MOER_MAX_PLAN_EXPERTS + 1);
  check_same_type("output", *args.output, *args.expert_outputs);
}

}  // namespace moe_router::checks
