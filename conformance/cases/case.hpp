// One call to a router: its settings, its inputs, and its outputs before the call.
#pragma once

#include <array>
#include <string>

#include "cases/tensor.hpp"

namespace moe_router::conformance {

struct Inputs {
  Tensor logits, hidden_states, gate_weight, gate_bias, correction_bias, expert_scale;
  Tensor forced_ids, token_ids, token_to_experts, logical_to_physical, replica_count;
  Tensor num_valid_tokens, padding_mask;
};

struct Outputs {
  Tensor weights, ids, logical_ids, packed, expert_load, logits;

  bool operator==(const Outputs&) const = default;
};

struct Case {
  uint64_t seed = 0;
  moer_routing routing{};
  Inputs in;
  Outputs out;                // canaries, and in expert_load the counts so far
  bool refresh_gate = false;  // the gate is prepared from zeros, then refreshed

  [[nodiscard]] int64_t tokens() const { return out.weights.rows; }
  [[nodiscard]] bool ids_are_given() const { return in.forced_ids || in.token_ids; }
  // The optional tensors that this call passes.
  [[nodiscard]] moer_uses uses() const;
  // The seed, the settings and the tensors, on three lines.
  [[nodiscard]] std::string describe() const;
};

template <class Tensors>
struct Field {
  const char* name;
  Tensor Tensors::*tensor;
  const moer_tensor* moer_route_args::*argument;  // null for the tensors of a gate
  moer_uses use;
};

inline constexpr std::array<Field<Inputs>, 13> kInputs{{
    {"logits", &Inputs::logits, &moer_route_args::logits, 0},
    {"hidden_states", &Inputs::hidden_states, &moer_route_args::hidden_states,
     MOER_USE_HIDDEN_STATES},
    {"gate_weight", &Inputs::gate_weight, nullptr, MOER_USE_HIDDEN_STATES},
    {"gate_bias", &Inputs::gate_bias, nullptr, MOER_USE_HIDDEN_STATES},
    {"correction_bias", &Inputs::correction_bias, &moer_route_args::correction_bias, 0},
    {"expert_scale", &Inputs::expert_scale, &moer_route_args::expert_scale, MOER_USE_EXPERT_SCALE},
    {"forced_ids", &Inputs::forced_ids, &moer_route_args::forced_ids, MOER_USE_FORCED_IDS},
    {"token_ids", &Inputs::token_ids, &moer_route_args::token_ids, MOER_USE_TOKEN_TABLE},
    {"token_to_experts", &Inputs::token_to_experts, &moer_route_args::token_to_experts,
     MOER_USE_TOKEN_TABLE},
    {"logical_to_physical", &Inputs::logical_to_physical, &moer_route_args::logical_to_physical,
     MOER_USE_PLACEMENT},
    {"replica_count", &Inputs::replica_count, &moer_route_args::replica_count, MOER_USE_PLACEMENT},
    {"num_valid_tokens", &Inputs::num_valid_tokens, &moer_route_args::num_valid_tokens,
     MOER_USE_NUM_VALID_TOKENS},
    {"padding_mask", &Inputs::padding_mask, &moer_route_args::padding_mask, MOER_USE_PADDING_MASK},
}};

inline constexpr std::array<Field<Outputs>, 6> kOutputs{{
    {"weights", &Outputs::weights, &moer_route_args::weights, 0},
    {"ids", &Outputs::ids, &moer_route_args::ids, 0},
    {"logical_ids", &Outputs::logical_ids, &moer_route_args::logical_ids, MOER_USE_LOGICAL_IDS},
    {"packed", &Outputs::packed, &moer_route_args::packed, MOER_USE_PACKED},
    {"expert_load", &Outputs::expert_load, &moer_route_args::expert_load, MOER_USE_EXPERT_LOAD},
    {"logits_out", &Outputs::logits, &moer_route_args::logits_out, MOER_USE_LOGITS_OUT},
}};

// The settings that differ from their defaults.
std::string describe_settings(const moer_routing& routing);

// With the digits that tell any two floats apart.
std::string to_text(double number);

}  // namespace moe_router::conformance
