// The model families that we know, by the `model_type` of their config.json.
#pragma once

#include <string_view>

#include "model/layers.hpp"
#include "model/rule.hpp"

namespace moe_router::model {

// What follows "layers.N." in a checkpoint. Each field lists the publisher's name and the one that
// transformers uses in memory, since either may be saved.
struct Tensors {
  std::string_view gate_weight{};
  std::string_view correction_bias{};
  std::string_view gate_weight_transposed{};   // stored as H, E
  std::string_view correction_bias_stacked{};  // stored as 2, E: for text, then for images
  std::string_view gate_bias{};
  std::string_view expert_scale{};
  std::string_view token_to_experts{};
  std::string_view stack = "layers";
  Number gate_scale{"", 1};  // multiplies the gate's output
  std::string_view note{};   // for whoever brings hidden states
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

// A multimodal config around a text config.
struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;
  bool takes_any_text = false;  // the text config's own model_type counts, if it has one
};

struct Refusal {
  std::string_view model_type;
  std::string_view reason;
};

// Each gives nullptr for a type that its table lacks.
const Family* find_family(std::string_view model_type);
const Wrapper* find_wrapper(std::string_view model_type);
const Refusal* find_refusal(std::string_view model_type);

}  // namespace moe_router::model
