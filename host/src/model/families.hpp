// The model families that we know, by the `model_type` of their config.json.
#pragma once

#include <span>
#include <string_view>

#include "model/layers.hpp"
#include "model/rule.hpp"

namespace moe_router::model {

// What follows a layer's `stack` in a checkpoint. Each field lists the publisher's name and the one
// that transformers uses in memory, since either may be saved.
struct Tensors {
  std::string_view gate_weight{};
  std::string_view correction_bias{};
  std::string_view gate_weight_transposed{};   // stored as H, E
  std::string_view correction_bias_stacked{};  // stored as 2, E: for text, then for images
  std::string_view gate_bias{};
  Flag has_gate_bias{"", true};
  std::string_view expert_scale{};
  std::string_view token_to_experts{};
  std::string_view stack = "layers.{}";  // {} is the layer
  Count num_routers{"", 0};              // above 0, the layers take that many routers in turn
  Number gate_scale{"", 1};              // multiplies the gate's output
  std::string_view note{};               // for whoever brings hidden states
  std::string_view note_needs{};         // keys, one of which must be set for the note to apply
};

struct Sizes {
  Count hidden;
  Count layers;
};

struct Family {
  std::string_view model_type;
  Sizes sizes;
  Count experts;
  Count top_k;
  Rule rule;
  Layers layers;
  Tensors tensors;
};

// Mistral's params.json names no type, so we give it one.
constexpr std::string_view kMistralParamsType = "mistral_params";

std::span<const Family> transformers_families();
std::span<const Family> engine_families();

}  // namespace moe_router::model
