// A Mixture-of-Experts layer as an engine would write it: route, plan, permute, run each expert on
// its own rows, and combine.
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
        gate_(mr::matrix(layer.gate.data(), MOER_F32, experts(), width())),
        // Calls on one stream follow each other, so they can share a workspace.
        workspace_(router, std::max(router.workspace(max_tokens, nullptr, nullptr, &gate_).size,
                                    router.plan_sizes(max_tokens * top_k()).workspace_size)),
        weights_(max_tokens * top_k()),
        ids_(weights_.size()),
        sorted_slots_(weights_.size()),
        slot_rows_(weights_.size()),
        offsets_(experts() + 1),
        load_(experts()),
        expert_inputs_(weights_.size() * width()),
        expert_outputs_(expert_inputs_.size()) {}

  // Writes the layer's output for `hidden` (T, H) to `out`. T is at most max_tokens.
  void forward(std::span<const float> hidden, std::span<float> out) {
    const int64_t tokens = std::ssize(hidden) / width();
    const int64_t rows = tokens * top_k();  // with blocks of one row, a plan has a row per slot
    const Views views{.hidden = mr::matrix(hidden.data(), MOER_F32, tokens, width()),
                      .weights = mr::matrix(weights_.data(), MOER_F32, tokens, top_k()),
                      .ids = mr::matrix(ids_.data(), MOER_I32, tokens, top_k()),
                      .load = mr::vector(load_.data(), MOER_I32, experts()),
                      .offsets = mr::vector(offsets_.data(), MOER_I32, experts() + 1),
                      .sorted_slots = mr::vector(sorted_slots_.data(), MOER_I32, rows),
                      .slot_rows = mr::matrix(slot_rows_.data(), MOER_I32, tokens, top_k()),
                      .expert_inputs = mr::matrix(expert_inputs_.data(), MOER_F32, rows, width()),
                      .expert_outputs = mr::matrix(expert_outputs_.data(), MOER_F32, rows, width()),
                      .out = mr::matrix(out.data(), MOER_F32, tokens, width())};
    route(views);
    plan(views);
    permute(views);
    for (int64_t expert = 0; expert < experts(); ++expert) run_expert(expert);
    combine(views);
  }

  // The tokens that each expert has had so far.
  [[nodiscard]] const std::vector<int32_t>& load() const { return load_; }

 private:
  struct Views {
    moer_tensor hidden, weights, ids, load, offsets, sorted_slots, slot_rows;
    moer_tensor expert_inputs, expert_outputs, out;
  };

  void route(const Views& views) const {
    auto args = mr::sized<moer_route_args>();
    args.hidden_states = &views.hidden;
    args.gate_weight = &gate_;
    args.weights = &views.weights;
    args.ids = &views.ids;
    args.expert_load = &views.load;
    args.workspace = workspace_.data();
    args.workspace_size = workspace_.size();
    router_.route(args);
  }

  void plan(const Views& views) const {
    auto args = mr::sized<moer_plan_args>();
    args.block_size = 1;
    args.ids = &views.ids;
    args.offsets = &views.offsets;
    args.sorted_slots = &views.sorted_slots;
    args.slot_rows = &views.slot_rows;
    args.workspace = workspace_.data();
    args.workspace_size = workspace_.size();
    router_.plan(args);
  }

  void permute(const Views& views) const {
    auto args = mr::sized<moer_permute_args>();
    args.slots_per_token = top_k();
    args.hidden_states = &views.hidden;
    args.sorted_slots = &views.sorted_slots;
    args.rows = &views.expert_inputs;
    router_.permute(args);
  }

  // An engine has one grouped matrix product here, which takes the same offsets.
  void run_expert(int64_t expert) {
    for (int64_t row = offsets_[expert]; row < offsets_[expert + 1]; ++row) {
      const float* token = &expert_inputs_[row * width()];
      for (int64_t i = 0; i < width(); ++i) {
        const float* line = &layer_.experts[(expert * width() + i) * width()];
        expert_outputs_[row * width() + i] =
            std::max(0.0F, std::inner_product(line, line + width(), token, 0.0F));
      }
    }
  }

  void combine(const Views& views) const {
    auto args = mr::sized<moer_combine_args>();
    args.expert_outputs = &views.expert_outputs;
    args.weights = &views.weights;
    args.slot_rows = &views.slot_rows;
    args.offsets = &views.offsets;
    args.output = &views.out;
    router_.combine(args);
  }

  [[nodiscard]] int64_t experts() const { return router_.routing().num_experts; }
  [[nodiscard]] int64_t top_k() const { return router_.routing().top_k; }
  [[nodiscard]] int64_t width() const { return layer_.hidden_size; }

  const mr::Router& router_;
  const LayerWeights& layer_;
  moer_tensor gate_;  // read in place at each call
  mr::DeviceBuffer workspace_;
  std::vector<float> weights_;
  std::vector<int32_t> ids_, sorted_slots_, slot_rows_, offsets_, load_;
  std::vector<float> expert_inputs_, expert_outputs_;
};

}  // namespace example
