#include "model/describe.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "model/drafts.hpp"
#include "model/unread.hpp"
#include "moe_router/kit/error.hpp"

namespace moe_router::model {
namespace {

// Pruned checkpoints give each layer's E here, and the largest under the family's own key.
constexpr std::string_view kPrunedCounts = "n_routed_experts_per_layer";

// The layers from `first` up to `end` that have experts, or only those of one kind.
std::vector<int64_t> layers_in(const LayerKinds& kinds, int64_t first, int64_t end,
                               std::optional<LayerKind> only = {}) {
  std::vector<int64_t> layers;
  for (int64_t layer = first; layer < end; ++layer) {
    if (only ? kinds[layer] == only : kinds[layer] != LayerKind::kDense) layers.push_back(layer);
  }
  return layers;
}

// Such as "1, 3-60".
std::string spans(const std::vector<int64_t>& layers) {
  constexpr size_t kMostShown = 12;
  std::vector<std::string> parts;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    if (parts.size() == kMostShown) return fmt::format("{}, ...", fmt::join(parts, ", "));
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    parts.push_back(first == last ? fmt::format("{}", layers[first])
                                  : fmt::format("{}-{}", layers[first], layers[last]));
  }
  return joined(parts);
}

class Reader {
 public:
  explicit Reader(const Identified& model)
      : keys_(model.keys.unrecorded()),
        passed_over_(model.passed_over),
        family_(*model.family),
        drafts_(drafts_of(family_.model_type)),
        kinds_(layer_kinds(keys_, family_.sizes.layers, family_.layers)),
        num_layers_(std::ssize(kinds_)) {
    find_dense_from(0);
    add_drafts();
    if (layers_in(kinds_, 0, num_layers_).empty()) {
      keys_.fail(fmt::format("this {} model is dense: none of its layers has experts",
                             family_.model_type));
    }
  }

  [[nodiscard]] Model read(std::optional<int64_t> layer) const {
    const Routing routing = layer ? own_routing(*layer) : common_routing();
    const auto gate_scale = static_cast<float>(keys_.number(family_.tensors.gate_scale));
    if (std::isinf(gate_scale)) keys_.reject(family_.tensors.gate_scale.keys, "wanted an f32");
    const bool gate_bias = keys_.flag(family_.tensors.has_gate_bias);
    const int64_t hidden_size = keys_.count(family_.sizes.hidden);
    return {.routing = routing.as_text(),
            .gate_scale = gate_scale,
            .description = {{"family", family_.model_type},
                            {"folder", nullptr},
                            {"hidden_size", hidden_size},
                            {"num_layers", num_layers_},
                            {"moe_layers", layers_in(kinds_, 0, num_layers_)},
                            {"hash_layers", layers_in(kinds_, 0, num_layers_, LayerKind::kHashed)},
                            {"draft_layers", layers_in(kinds_, num_layers_, std::ssize(kinds_))},
                            {"layer", layer ? Json(*layer) : Json()},
                            {"tensors", layer ? tensor_names(routing, *layer, gate_bias) : Json()},
                            {"gate_scale", gate_scale},
                            {"notes", notes(routing, layer, gate_scale)}}};
  }

 private:
  // A layer that counts no experts is dense.
  void find_dense_from(int64_t first) {
    for (const int64_t layer : layers_in(kinds_, first, std::ssize(kinds_))) {
      if (keys_.at_layer(layer).count(family_.experts, 0) == 0) kinds_[layer] = LayerKind::kDense;
    }
  }

  // A model runs without its drafts, so a fault in their keys stops only whoever asks for one.
  void add_drafts() {
    try {
      std::ranges::copy(draft_kinds(keys_, drafts_, num_layers_), std::back_inserter(kinds_));
      find_dense_from(num_layers_);
    } catch (const Error& fault) {
      kinds_.resize(num_layers_);
      draft_fault_ = fault;
    }
  }

  // A shorter list may leave out the dense layers, or the last ones, so it counts for none.
  [[nodiscard]] int64_t num_pruned_layers() const {
    const int64_t length = keys_.length(kPrunedCounts);
    return length < num_layers_ ? 0 : length;
  }

  // By the family's own keys.
  [[nodiscard]] Routing routing_of(int64_t layer) const {
    const Keys keys = keys_.at_layer(layer);
    const auto in_drafts = [&](std::string_view key, const Count& otherwise) {
      return layer >= num_layers_ && keys.count({key, 0}, 0) > 0 ? Count{key} : otherwise;
    };
    Routing routing = apply_rule(keys, in_drafts(drafts_.experts, family_.experts),
                                 in_drafts(drafts_.top_k, family_.top_k), family_.rule);
    if (kinds_[layer] == LayerKind::kHashed) routing.use_correction_bias = false;
    return routing;
  }

  [[nodiscard]] Routing own_routing(int64_t layer) const {
    if (layer >= num_layers_ && draft_fault_) throw Error(*draft_fault_);
    if (layer < 0 || layer >= std::ssize(kinds_)) {
      keys_.fail(fmt::format("there is no layer {}: this model's layers are 0-{}{}", layer,
                             kinds_.size() - 1,
                             std::ssize(kinds_) > num_layers_ ? ", with its draft layers" : ""));
    }
    if (kinds_[layer] == LayerKind::kDense) {
      keys_.fail(fmt::format("layer {} is dense; the layers with experts are {}", layer,
                             spans(layers_in(kinds_, 0, num_layers_))));
    }
    Routing routing = routing_of(layer);
    if (layer < num_pruned_layers()) {
      routing.num_experts = keys_.at_layer(layer).count({kPrunedCounts});
      if (routing.num_experts < 1) {
        keys_.reject(kPrunedCounts, fmt::format("which gives layer {} no experts", layer));
      }
    }
    return routing;
  }

  [[nodiscard]] Routing common_routing() const {
    auto layers = layers_in(kinds_, 0, num_layers_, LayerKind::kScored);
    if (layers.empty()) layers = layers_in(kinds_, 0, num_layers_);
    const Routing first = routing_of(layers.front());
    for (const int64_t layer : layers) {
      if (routing_of(layer) == first) continue;
      keys_.fail(
          fmt::format("layers {} and {} route differently: choose one with `layer` (--layer)",
                      layers.front(), layer));
    }
    return first;
  }

  [[nodiscard]] bool has_tensors_note() const {
    const std::string_view needs = family_.tensors.note_needs;
    if (needs.empty()) return !family_.tensors.note.empty();
    const auto is_set = [&](const Keys& keys) { return !keys.is_off(needs); };
    return is_set(keys_) || std::ranges::any_of(passed_over_, is_set);
  }

  // Call it last, as it reports the keys that nothing has read.
  [[nodiscard]] std::vector<std::string> notes(const Routing& routing, std::optional<int64_t> layer,
                                               float gate_scale) const {
    std::vector<std::string> notes;
    if (keys_.has(kPrunedCounts) && num_pruned_layers() == 0) {
      notes.push_back(
          fmt::format("{} has no effect: wanted a list with a count for each of {} layers",
                      kPrunedCounts, num_layers_));
    } else if (keys_.has(kPrunedCounts) && !layer) {
      notes.push_back(
          fmt::format("{} gives each layer its own num_experts, which counts only "
                      "with `layer` (--layer)",
                      kPrunedCounts));
    }
    std::ranges::copy(unread_keys(keys_, routing), std::back_inserter(notes));
    std::ranges::copy(keys_.disagreements(), std::back_inserter(notes));
    for (const Keys& other : passed_over_) {
      std::ranges::copy(keys_passed_over(other, keys_), std::back_inserter(notes));
    }
    if (draft_fault_) {
      notes.push_back(fmt::format("the draft layers are left out: {}", draft_fault_->what()));
    }
    if (!routing.note.empty()) notes.emplace_back(routing.note);
    if (layer && has_tensors_note()) notes.emplace_back(family_.tensors.note);
    if (gate_scale != 1) {
      notes.push_back(
          fmt::format("the gate's output is multiplied by gate_scale, {}: logits that you bring "
                      "must include it",
                      gate_scale));
    }
    return notes;
  }

  // Such as "layers.3".
  [[nodiscard]] std::string stack_of(int64_t layer) const {
    if (layer >= num_layers_ && !drafts_.stack.empty()) {
      return fmt::format(fmt::runtime(drafts_.stack), layer - num_layers_);
    }
    const int64_t routers = keys_.count(family_.tensors.num_routers);
    return fmt::format(fmt::runtime(family_.tensors.stack), routers > 0 ? layer % routers : layer);
  }

  [[nodiscard]] Json tensor_names(const Routing& routing, int64_t layer, bool gate_bias) const {
    const Tensors& tensors = family_.tensors;
    Json names = Json::object();
    const auto add = [&](const char* role, std::string_view endings) {
      for (const auto ending : split(endings)) {
        names[role].push_back(fmt::format("{}.{}", stack_of(layer), ending));
      }
    };
    add("gate_weight", tensors.gate_weight);
    add("gate_weight_transposed", tensors.gate_weight_transposed);
    if (gate_bias) add("gate_bias", tensors.gate_bias);
    add("expert_scale", tensors.expert_scale);
    if (routing.use_correction_bias) {
      add("correction_bias", tensors.correction_bias);
      add("correction_bias_stacked", tensors.correction_bias_stacked);
    }
    if (kinds_[layer] == LayerKind::kHashed) add("token_to_experts", tensors.token_to_experts);
    return names;
  }

  Keys keys_;
  std::vector<Keys> passed_over_;
  const Family& family_;
  const Drafts& drafts_;
  LayerKinds kinds_;  // the model's own layers, then its drafts
  int64_t num_layers_;
  std::optional<Error> draft_fault_;
};

}  // namespace

Model describe(const Identified& model, std::optional<int64_t> layer) {
  return Reader(model).read(layer);
}

}  // namespace moe_router::model
