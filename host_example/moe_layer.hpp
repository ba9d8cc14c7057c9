// A Mixture-of-Experts layer as an engine would write it: route, then run the experts.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "moe_router/router.hpp"

namespace example {

namespace mr = moe_router;

struct LayerWeights {
  int64_t hidden_size;         // H
  int64_t intermediate_size;   // I
  std::vector<float> router;   // E, H
  std::vector<float> gate_up;  // E, 2 I, H: each expert's gate projection, then its up projection
  std::vector<float> down;     // E, H, I
};

class MoeLayer {
 public:
  // All that can fail fails here, and all memory is set aside here. The weights are read in place
  // at each call, so they must outlive the layer.
  MoeLayer(const mr::Router& router, const LayerWeights& layer, int64_t max_tokens)
      : router_(router),
        layer_(layer),
        weights_(max_tokens * top_k()),
        ids_(weights_.size()),
        load_(experts()),
        workspace_(router, workspace_size(max_tokens)) {}

  // Writes the layer's output for `hidden` (T, H) to `out`. T is at most max_tokens.
  void forward(std::span<const float> hidden, std::span<float> out) {
    const Views views =
        views_of(hidden.data(), out.data(), std::ssize(hidden) / layer_.hidden_size);
    router_.route(with_workspace(route_args(views)));
    router_.experts(with_workspace(experts_args(views)));
  }

  // The tokens that each expert has had so far.
  [[nodiscard]] const std::vector<int32_t>& load() const { return load_; }

 private:
  struct Views {
    moer_tensor hidden, router, weights, ids, load, out;
    moer_projection gate, up, down;
  };

  static moer_projection projection(const moer_stack& weight) {
    auto made = mr::sized<moer_projection>();
    made.weight = weight;
    return made;
  }

  [[nodiscard]] Views views_of(const float* hidden, float* out, int64_t tokens) const {
    const int64_t width = layer_.hidden_size;
    const int64_t inner = layer_.intermediate_size;
    moer_stack gate = mr::stack(layer_.gate_up.data(), MOER_F32, experts(), 2 * inner, width);
    gate.shape[1] = inner;
    moer_stack up = gate;
    up.data = layer_.gate_up.data() + inner * width;
    return {.hidden = mr::matrix(hidden, MOER_F32, tokens, width),
            .router = mr::matrix(layer_.router.data(), MOER_F32, experts(), width),
            .weights = mr::matrix(weights_.data(), MOER_F32, tokens, top_k()),
            .ids = mr::matrix(ids_.data(), MOER_I32, tokens, top_k()),
            .load = mr::vector(load_.data(), MOER_I32, experts()),
            .out = mr::matrix(out, MOER_F32, tokens, width),
            .gate = projection(gate),
            .up = projection(up),
            .down = projection(mr::stack(layer_.down.data(), MOER_F32, experts(), width, inner))};
  }

  static moer_route_args route_args(const Views& views) {
    auto args = mr::sized<moer_route_args>();
    args.hidden_states = &views.hidden;
    args.gate_weight = &views.router;
    args.weights = &views.weights;
    args.ids = &views.ids;
    args.expert_load = &views.load;
    return args;
  }

  static moer_experts_args experts_args(const Views& views) {
    auto args = mr::sized<moer_experts_args>();
    args.hidden_states = &views.hidden;
    args.ids = &views.ids;
    args.weights = &views.weights;
    args.gate_proj = &views.gate;
    args.up_proj = &views.up;
    args.down_proj = &views.down;
    args.activation = MOER_ACTIVATION_SILU;
    args.output = &views.out;
    return args;
  }

  // One call follows the other, so they share a workspace. Asking for its size reads no data.
  [[nodiscard]] uint64_t workspace_size(int64_t max_tokens) const {
    const Views largest = views_of(nullptr, nullptr, max_tokens);
    return std::max(router_.workspace_for(route_args(largest)).size,
                    router_.workspace_for(experts_args(largest)).size);
  }

  template <class Args>
  [[nodiscard]] Args with_workspace(Args args) const {
    args.workspace = workspace_.data();
    args.workspace_size = workspace_.size();
    return args;
  }

  [[nodiscard]] int64_t experts() const { return router_.routing().num_experts; }
  [[nodiscard]] int64_t top_k() const { return router_.routing().top_k; }

  const mr::Router& router_;
  const LayerWeights& layer_;
  std::vector<float> weights_;
  std::vector<int32_t> ids_, load_;
  mr::DeviceBuffer workspace_;
};

}  // namespace example
