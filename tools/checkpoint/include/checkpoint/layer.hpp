// One layer's router tensors, from a model's folder.
#pragma once

#include <optional>

#include "checkpoint/model_folder.hpp"
#include "checkpoint/tensor.hpp"

namespace moe_router::checkpoint {

// Folds the config's gate_scale into the gate among `tensors`, wherever that came from. Returns the
// factor that it applied, or 1.
float scale_gate(std::string_view described_config, StoredTensors& tensors);

// From moer_config_describe's JSON. Nothing, unless the config names a model on disk.
std::optional<ModelFolder> model_folder(std::string_view described_config);

// A tensor's role is its name in a call: gate_weight, gate_bias, correction_bias, expert_scale or
// token_to_experts.
class Layer {
 public:
  // From moer_config_describe's JSON. Nothing, unless the config names a model and a layer.
  static std::optional<Layer> of(std::string_view described_config);

  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] bool has_weights() const { return folder_ && folder_->has_weights(); }
  [[nodiscard]] int64_t hidden_size() const { return hidden_size_; }
  [[nodiscard]] bool model_has_hash_layers() const { return model_has_hash_layers_; }
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  // Whether this layer of this family has such a tensor.
  [[nodiscard]] bool has(const std::string& role) const { return endings_.contains(role); }

  // Finds these tensors and no others, in the shapes that a call takes. A tensor that is absent,
  // quantized or of another shape throws an Error that names it.
  [[nodiscard]] StoredTensors open(const std::vector<std::string>& roles) const;

 private:
  using Endings = std::vector<std::string>;

  [[nodiscard]] std::string find(const TensorFiles& files, const std::string& role) const;
  [[nodiscard]] StoredTensor open_one(const TensorFiles& files, const std::string& role) const;

  int64_t number_ = 0;
  std::optional<ModelFolder> folder_;
  int64_t num_experts_ = 0;
  int64_t gate_rows_ = 0;  // shared experts that have a score have rows too
  int64_t top_k_ = 0;
  int64_t hidden_size_ = 0;
  bool model_has_hash_layers_ = false;
  std::vector<std::string> notes_;
  std::map<std::string, Endings> endings_;
};

}  // namespace moe_router::checkpoint
