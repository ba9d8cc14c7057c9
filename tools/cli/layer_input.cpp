#include "layer_input.hpp"

#include <fmt/format.h>

#include "checkpoint/layer.hpp"
#include "command.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

using checkpoint::Layer;

[[noreturn]] void refuse(const Layer& layer, std::string_view reason) {
  throw Error(MOER_INVALID_ARGUMENT, fmt::format("layer {} {}", layer.number(), reason));
}

StoredTensors open_missing(const Config& config, const Layer& layer, const StoredTensors& inputs,
                           bool with_gate) {
  if (with_gate && !layer.has("gate_weight") && !inputs.contains("gate_weight")) {
    refuse(layer, "has no gate_weight: " + joined(layer.notes(), "; "));
  }
  const bool forced = inputs.contains("forced_ids");
  const bool picks = !forced || inputs.contains("forced_mask");
  const std::pair<std::string, bool> needs[] = {
      {"gate_weight", with_gate},
      {"gate_bias", with_gate},
      {"correction_bias", picks && config.routing().use_correction_bias != 0},
      {"expert_scale", true},
      {"token_to_experts", !forced},
  };
  std::vector<std::string> roles;
  for (const auto& [role, needed] : needs) {
    if (!needed || !layer.has(role)) continue;
    if (inputs.contains(role)) {
      note(fmt::format("INPUT's {} takes the place of layer {}'s", role, layer.number()));
    } else {
      roles.push_back(role);
    }
  }
  StoredTensors tensors = layer.open(roles);
  for (const std::string& text : layer.notes()) note(text);
  return tensors;
}

// One INPUT should serve each layer of a model in which only some layers look at the tokens.
void settle_token_ids(const Layer& layer, StoredTensors& inputs) {
  if (layer.has("token_to_experts") && !inputs.contains("forced_ids")) {
    if (!inputs.contains("token_ids")) {
      refuse(layer, "is a hash layer, which takes its experts from a table: INPUT needs token_ids");
    }
  } else if (layer.model_has_hash_layers() && !inputs.contains("token_to_experts") &&
             inputs.erase("token_ids") != 0) {
    note(fmt::format("token_ids play no part in layer {} here", layer.number()));
    if (!inputs.contains("forced_ids")) inputs.erase("forced_mask");
  }
}

}  // namespace

StoredTensors with_layer_tensors(const Config& config, StoredTensors inputs) {
  const std::string described = config.describe();
  const bool own_gate = inputs.contains("gate_weight");
  if (const auto layer = Layer::of(described)) {
    settle_token_ids(*layer, inputs);
    inputs.merge(open_missing(config, *layer, inputs, inputs.contains("hidden_states")));
  }
  if (const float factor = checkpoint::scale_gate(described, inputs); factor != 1 && own_gate) {
    note(fmt::format("INPUT's gate is multiplied by gate_scale, {}", factor));
  }
  return inputs;
}

StoredTensors layer_tensors_for_random(const Config& config, int64_t hidden_size) {
  const auto layer = Layer::of(config.describe());
  if (!layer) return {};
  if (layer->has_weights()) {
    StoredTensors tensors = open_missing(config, *layer, {}, hidden_size != 0);
    if (hidden_size != 0 && hidden_size != layer->hidden_size()) {
      refuse(*layer, fmt::format("has a gate of width {}, and --hidden is {}", layer->hidden_size(),
                                 hidden_size));
    }
    checkpoint::scale_gate(config.describe(), tensors);
    return tensors;
  }
  if (layer->has("token_to_experts")) {
    refuse(*layer, "is a hash layer, and its table is in the model's weights, which are not there");
  }
  note("the model's weights are not there, so its tensors are random too");
  return {};
}

}  // namespace moe_router::cli
