// Which of a model's layers route. Each function is one way in which configs say so.
#pragma once

#include <vector>

#include "model/keys.hpp"

namespace moe_router::model {

enum class LayerKind { kDense, kScored, kHashed };
using LayerKinds = std::vector<LayerKind>;

struct Layers {
  using Rule = LayerKinds (*)(const Keys& keys, int64_t num_layers, const Count& parameter);
  Rule rule;
  Count parameter{};
};

// Refuses a count that is negative, or past the limit on layers.
int64_t layer_count(const Keys& keys, const Count& count, std::optional<int64_t> if_null = {});

// One entry per layer.
LayerKinds layer_kinds(const Keys& keys, const Count& num_layers, const Layers& layers);

LayerKinds every_layer(const Keys& keys, int64_t num_layers, const Count& unused);
// Every layer or none, by the flag that `enabled` names.
LayerKinds if_enabled(const Keys& keys, int64_t num_layers, const Count& enabled);
// `mlp_layer_types`, or else the layers from `first` on that `moe_layer_freq` allows.
LayerKinds after_dense(const Keys& keys, int64_t num_layers, const Count& first);
// As after_dense, but a list of layers or of flags overrides `first`.
LayerKinds listed(const Keys& keys, int64_t num_layers, const Count& first);
// Qwen's `decoder_sparse_step`, less `mlp_only_layers`, which defaults to the layers below `first`.
LayerKinds sparse_step(const Keys& keys, int64_t num_layers, const Count& first);
LayerKinds after_hashed(const Keys& keys, int64_t num_layers, const Count& first);
LayerKinds dots_vision_layers(const Keys& keys, int64_t num_layers, const Count& unused);
LayerKinds ernie_layers(const Keys& keys, int64_t num_layers, const Count& first);
LayerKinds hunyuan_layers(const Keys& keys, int64_t num_layers, const Count& experts);
LayerKinds jamba_layers(const Keys& keys, int64_t num_layers, const Count& experts);
LayerKinds llama4_layers(const Keys& keys, int64_t num_layers, const Count& unused);
LayerKinds mistral_layers(const Keys& keys, int64_t num_layers, const Count& unused);
LayerKinds nomic_layers(const Keys& keys, int64_t num_layers, const Count& unused);
LayerKinds olmo_layers(const Keys& keys, int64_t num_layers, const Count& unused);
// The pattern gives the number of layers too.
LayerKinds nemotron_layers(const Keys& keys, int64_t unused_count, const Count& unused);

// By a list of "sparse" and "dense".
LayerKinds from_types(const Keys& keys, std::string_view key, int64_t num_layers);
// By Step's list of layer numbers, if the config has one.
std::optional<LayerKinds> enumerated(const Keys& keys, int64_t num_layers);
// By the first of `lists`, which name each layer's type, or else by a letter for each layer.
LayerKinds nemotron_pattern(const Keys& keys, std::string_view lists, const Word& letters);

}  // namespace moe_router::model
