// Checks the tensors of one moer_route call against docs/routing.md.
#pragma once

#include <array>

#include "handles.hpp"
#include "tensor_check.hpp"

namespace moe_router {

struct TensorSlot {
  const char* name;
  const moer_tensor* moer_route_args::*member;
};

constexpr std::array kTensorSlots{
    TensorSlot{"logits", &moer_route_args::logits},
    TensorSlot{"hidden_states", &moer_route_args::hidden_states},
    TensorSlot{"correction_bias", &moer_route_args::correction_bias},
    TensorSlot{"expert_scale", &moer_route_args::expert_scale},
    TensorSlot{"forced_ids", &moer_route_args::forced_ids},
    TensorSlot{"token_ids", &moer_route_args::token_ids},
    TensorSlot{"token_to_experts", &moer_route_args::token_to_experts},
    TensorSlot{"logical_to_physical", &moer_route_args::logical_to_physical},
    TensorSlot{"replica_count", &moer_route_args::replica_count},
    TensorSlot{"num_valid_tokens", &moer_route_args::num_valid_tokens},
    TensorSlot{"padding_mask", &moer_route_args::padding_mask},
    TensorSlot{"weights", &moer_route_args::weights},
    TensorSlot{"ids", &moer_route_args::ids},
    TensorSlot{"logical_ids", &moer_route_args::logical_ids},
    TensorSlot{"packed", &moer_route_args::packed},
    TensorSlot{"expert_load", &moer_route_args::expert_load},
    TensorSlot{"logits_out", &moer_route_args::logits_out}};

// Room for each tensor and the workspace. It is apart from CallCheck so that the compiler can keep
// all of that in registers.
using Regions = std::array<Region, kTensorSlots.size() + 1>;

MOER_INLINE void check_owner(const Backend& backend, const moer_gate& gate) {
  if (&gate.backend() != &backend) refuse_call("gate: another router prepared it");
}

class CallCheck {
 public:
  MOER_INLINE CallCheck(const Backend& backend, const moer_route_args& args, Regions& regions)
      : backend_(backend), args_(args), first_(regions.data()), next_(first_) {}

  // Throws at the first fault. It gives up with false at a tensor of another release's size.
  [[nodiscard]] MOER_INLINE bool run() {
    return source() && steering() && given_ids() && placement() && padding() && outputs() &&
           extra_outputs();
  }

  [[nodiscard]] MOER_INLINE int64_t tokens() const { return tokens_; }

  // Memory that the call writes, after all that it reads.
  MOER_INLINE void claim(const Region& region) {
    keep(region);
    for (const Region* other = first_; other != next_ - 1; ++other) {
      if (region.begin < other->end && other->begin < region.end) {
        check_interleaved(next_[-1], *other);
      }
    }
  }

 private:
  MOER_INLINE bool source() {
    const moer_tensor* rows = args_.logits;
    if (rows != nullptr) [[likely]] {
      if (args_.hidden_states != nullptr) both("logits and hidden_states");
      if (args_.gate != nullptr) both("logits and gate");
      if (args_.logits_out != nullptr) refuse_call("logits_out needs hidden_states and a gate");
      if (!input("logits", rows, kFloat, {"T"}, experts())) return false;
    } else {
      rows = args_.hidden_states;
      if (rows == nullptr) refuse_call("the call has neither logits nor hidden_states");
      backend_.require(MOER_USE_HIDDEN_STATES);
      if (args_.gate == nullptr)
        refuse_call("hidden_states needs a gate, prepared from gate_weight");
      check_owner(backend_, *args_.gate);
      if (!input("hidden_states", rows, kFloat, {"T"},
                 {"gate_weight's H", args_.gate->hidden_size}))
        return false;
    }
    tokens_ = rows->shape[0];
    return true;
  }

  MOER_INLINE bool steering() {
    if (args_.correction_bias != nullptr) {
      if (routing().use_correction_bias == 0) {
        refuse_call("correction_bias is given, but use_correction_bias is false");
      }
      if (!input("correction_bias", args_.correction_bias, kFloat, experts())) return false;
    } else if (routing().use_correction_bias != 0 && args_.forced_ids == nullptr &&
               args_.token_ids == nullptr && args_.token_to_experts == nullptr) {
      refuse_call("correction_bias is missing, but use_correction_bias is true");
    }
    return !uses(args_.expert_scale, MOER_USE_EXPERT_SCALE) ||
           input("expert_scale", args_.expert_scale, kFloat, experts());
  }

  MOER_INLINE bool given_ids() {
    if (args_.token_ids == nullptr && args_.token_to_experts == nullptr) [[likely]] {
      return !uses(args_.forced_ids, MOER_USE_FORCED_IDS) ||
             input("forced_ids", args_.forced_ids, kIndex, rows(), picks());
    }
    if (args_.forced_ids != nullptr)
      both("forced_ids and a token table (token_ids, token_to_experts)");
    if (args_.token_ids == nullptr) refuse_call("token_to_experts needs token_ids");
    if (args_.token_to_experts == nullptr) refuse_call("token_ids needs token_to_experts");
    backend_.require(MOER_USE_TOKEN_TABLE);
    return input("token_ids", args_.token_ids, kIndex, rows()) &&
           input("token_to_experts", args_.token_to_experts, kIndex, {"V"}, picks());
  }

  MOER_INLINE bool placement() {
    if (args_.logical_to_physical == nullptr && args_.replica_count == nullptr) [[likely]] {
      return true;
    }
    if (args_.logical_to_physical == nullptr)
      refuse_call("replica_count needs logical_to_physical");
    if (args_.replica_count == nullptr) refuse_call("logical_to_physical needs replica_count");
    backend_.require(MOER_USE_PLACEMENT);
    return input("logical_to_physical", args_.logical_to_physical, kIndex, experts(), {"R"}) &&
           input("replica_count", args_.replica_count, kIndex, experts());
  }

  MOER_INLINE bool padding() {
    if (uses(args_.num_valid_tokens, MOER_USE_NUM_VALID_TOKENS)) {
      if (args_.padding_mask != nullptr) both("num_valid_tokens and padding_mask");
      return input("num_valid_tokens", args_.num_valid_tokens, kIndex, {"1", 1});
    }
    return !uses(args_.padding_mask, MOER_USE_PADDING_MASK) ||
           input("padding_mask", args_.padding_mask, only(MOER_BOOL), rows());
  }

  MOER_INLINE bool outputs() {
    if (!output("weights", &required(args_.weights, "weights"), only(MOER_F32), rows(), slots()) ||
        !output("ids", &required(args_.ids, "ids"), kIndex, rows(), slots())) {
      return false;
    }
    if (args_.ids->dtype == MOER_I64) backend_.require(MOER_USE_I64_IDS);
    return true;
  }

  MOER_INLINE bool extra_outputs() {
    constexpr Dtypes kI32 = only(MOER_I32);
    return (!uses(args_.logical_ids, MOER_USE_LOGICAL_IDS) ||
            output("logical_ids", args_.logical_ids, kI32, rows(), picks())) &&
           (!uses(args_.packed, MOER_USE_PACKED) ||
            output("packed", args_.packed, kI32, rows(), slots())) &&
           (!uses(args_.expert_load, MOER_USE_EXPERT_LOAD) ||
            output("expert_load", args_.expert_load, kI32,
                   {"P", routing().num_physical_experts})) &&
           (!uses(args_.logits_out, MOER_USE_LOGITS_OUT) ||
            output("logits_out", args_.logits_out, only(MOER_F32), rows(), experts()));
  }

  // Whether an optional tensor is there, which the router must then allow.
  MOER_INLINE bool uses(const moer_tensor* tensor, moer_uses use) const {
    if (tensor == nullptr) [[likely]] {
      return false;
    }
    backend_.require(use);
    return true;
  }

  MOER_INLINE bool input(const char* name, const moer_tensor* tensor, Dtypes dtypes, Extent height,
                         Extent width = {}) {
    if (tensor->struct_size != sizeof(moer_tensor)) return false;
    keep(check_tensor(name, *tensor, dtypes, height, width));
    return true;
  }

  MOER_INLINE bool output(const char* name, const moer_tensor* tensor, Dtypes dtypes, Extent height,
                          Extent width = {}) {
    if (tensor->struct_size != sizeof(moer_tensor)) return false;
    claim(check_tensor(name, *tensor, dtypes, height, width));
    return true;
  }

  MOER_INLINE void keep(const Region& region) { *next_++ = region; }

  [[noreturn, gnu::cold, gnu::noinline]] static void both(const char* inputs) {
    throw Error(MOER_INVALID_ARGUMENT, std::string(inputs) + " are both given, wanted one of them");
  }

  [[nodiscard]] MOER_INLINE const moer_routing& routing() const { return backend_.routing(); }
  [[nodiscard]] MOER_INLINE Extent rows() const { return {"T", tokens_}; }
  [[nodiscard]] MOER_INLINE Extent experts() const { return {"E", routing().num_experts}; }
  [[nodiscard]] MOER_INLINE Extent picks() const { return {"k", routing().top_k}; }
  [[nodiscard]] MOER_INLINE Extent slots() const {
    return {"k + n", routing().top_k + routing().num_fused_shared_experts};
  }

  const Backend& backend_;
  const moer_route_args& args_;
  Region* first_;
  Region* next_;
  int64_t tokens_ = 0;
};

}  // namespace moe_router
