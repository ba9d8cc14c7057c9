// A Mixture-of-Experts layer as an engine would write it: route, run the experts, combine.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "moe_router/router.hpp"

namespace example {

namespace mr = moe_router;

struct LayerWeights {
  int64_t hidden_size;
  std::vector<float> gate;     // E, H
  std::vector<float> experts;  // E, H, H: each expert is relu(matrix * token)
};

class MoeLayer {
 public:
  // All that can fail fails here, and all memory is set aside here.
  MoeLayer(const mr::Router& router, const LayerWeights& layer, int64_t max_tokens)
      : router_(router),
        layer_(layer),
        gate_(router, mr::matrix(layer.gate.data(), MOER_F32, experts(), layer.hidden_size)),
        workspace_(router, router.workspace(max_tokens, gate_.get()).size),
        weights_(max_tokens * top_k()),
        ids_(max_tokens * top_k()),
        load_(experts()) {}

  // Adds the layer's output for `hidden` (T, H) to `out`. T is at most max_tokens.
  void forward(std::span<const float> hidden, std::span<float> out) {
    const int64_t width = layer_.hidden_size;
    const int64_t tokens = std::ssize(hidden) / width;
    route(hidden.data(), tokens);
    for (int64_t slot = 0; slot < tokens * top_k(); ++slot) {
      const int64_t row = slot / top_k() * width;
      add_expert(ids_[slot], weights_[slot], &hidden[row], &out[row]);
    }
  }

  // The tokens that each expert has had so far.
  [[nodiscard]] const std::vector<int32_t>& load() const { return load_; }

 private:
  void route(const float* hidden, int64_t tokens) {
    const moer_tensor hidden_states = mr::matrix(hidden, MOER_F32, tokens, layer_.hidden_size);
    const moer_tensor weights = mr::matrix(weights_.data(), MOER_F32, tokens, top_k());
    const moer_tensor ids = mr::matrix(ids_.data(), MOER_I32, tokens, top_k());
    const moer_tensor load = mr::vector(load_.data(), MOER_I32, experts());
    auto args = mr::sized<moer_route_args>();
    args.hidden_states = &hidden_states;
    args.gate = gate_.get();
    args.weights = &weights;
    args.ids = &ids;
    args.expert_load = &load;
    args.workspace = workspace_.data();
    args.workspace_size = workspace_.size();
    router_.route(args);
  }

  void add_expert(int64_t expert, float weight, const float* token, float* out) const {
    const int64_t width = layer_.hidden_size;
    for (int64_t i = 0; i < width; ++i) {
      const float* row = &layer_.experts[(expert * width + i) * width];
      out[i] += weight * std::max(0.0F, std::inner_product(row, row + width, token, 0.0F));
    }
  }

  [[nodiscard]] int64_t experts() const { return router_.routing().num_experts; }
  [[nodiscard]] int64_t top_k() const { return router_.routing().top_k; }

  const mr::Router& router_;
  const LayerWeights& layer_;
  mr::Gate gate_;
  mr::DeviceBuffer workspace_;
  std::vector<float> weights_;
  std::vector<int32_t> ids_;
  std::vector<int32_t> load_;
};

}  // namespace example
