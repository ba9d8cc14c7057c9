#include "model/layers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "text/text.hpp"

namespace moe_router::model {
namespace {

constexpr int64_t kMaxLayers = 4096;
constexpr std::string_view kTypes = "mlp_layer_types";
constexpr std::string_view kFrequency = "moe_layer_freq";

template <class Routes>
LayerKinds where(int64_t num_layers, Routes routes) {
  LayerKinds kinds;
  for (int64_t layer = 0; layer < num_layers; ++layer) {
    kinds.push_back(routes(layer) ? LayerKind::kScored : LayerKind::kDense);
  }
  return kinds;
}

LayerKinds among(int64_t num_layers, const std::vector<int64_t>& layers) {
  const std::set<int64_t> set(layers.begin(), layers.end());
  return where(num_layers, [&](int64_t layer) { return set.contains(layer); });
}

int64_t period(const Keys& keys, const Count& setting) {
  const int64_t value = keys.count(setting, setting.otherwise);
  if (value < 1) keys.reject(setting.keys, "wanted 1 or more");
  return value;
}

// A longer list is fine: some go on to the layers that predict further tokens.
void check_length(const Keys& keys, std::string_view key, size_t length, int64_t num_layers) {
  if (static_cast<int64_t>(length) < num_layers) {
    keys.reject(key, fmt::format("wanted an entry for each of {} layers", num_layers));
  }
}

LayerKinds where_positive(const Keys& keys, std::string_view key, int64_t num_layers) {
  const auto counts = keys.counts(key);
  check_length(keys, key, counts.size(), num_layers);
  return where(num_layers, [&](int64_t layer) { return counts[layer] > 0; });
}

// `other` is what the type that isn't `scored` stands for.
LayerKinds from_two_types(const Keys& keys, std::string_view key, int64_t num_layers,
                          std::string_view scored, std::string_view other, LayerKind other_kind) {
  const auto types = keys.words(key);
  check_length(keys, key, types.size(), num_layers);
  LayerKinds kinds;
  for (int64_t layer = 0; layer < num_layers; ++layer) {
    if (types[layer] != scored && types[layer] != other) {
      keys.reject(key, fmt::format("with {} in it; wanted {} or {}", in_quotes(types[layer]),
                                   scored, other));
    }
    kinds.push_back(types[layer] == scored ? LayerKind::kScored : other_kind);
  }
  return kinds;
}

std::vector<int64_t> comma_separated(const Keys& keys, std::string_view key) {
  const std::string_view text = keys.word({key});
  std::vector<int64_t> numbers;
  for (size_t at = 0; (at = text.find_first_not_of(", ", at)) != std::string_view::npos;) {
    const auto [end, problem] =
        std::from_chars(text.data() + at, text.data() + text.size(), numbers.emplace_back());
    if (problem != std::errc()) keys.reject(key, "wanted layer numbers with commas between them");
    at = end - text.data();
  }
  return numbers;
}

}  // namespace

int64_t layer_count(const Keys& keys, const Count& count, std::optional<int64_t> if_null) {
  const int64_t value = keys.count(count, if_null);
  if (value < 0 || value > kMaxLayers) {
    keys.reject(count.keys, fmt::format("wanted 0 to {}", kMaxLayers));
  }
  return value;
}

LayerKinds layer_kinds(const Keys& keys, const Count& num_layers, const Layers& layers) {
  return layers.rule(keys, layer_count(keys, num_layers), layers.parameter);
}

LayerKinds from_types(const Keys& keys, std::string_view key, int64_t num_layers) {
  return from_two_types(keys, key, num_layers, "sparse", "dense", LayerKind::kDense);
}

std::optional<LayerKinds> enumerated(const Keys& keys, int64_t num_layers) {
  constexpr std::string_view kList = "moe_layers_enum moe_layer_list";
  if (!keys.has(kList)) return {};
  return among(num_layers, keys.is_word(kList) ? comma_separated(keys, kList) : keys.counts(kList));
}

LayerKinds every_layer(const Keys&, int64_t num_layers, const Count&) {
  return LayerKinds(num_layers, LayerKind::kScored);
}

LayerKinds if_enabled(const Keys& keys, int64_t num_layers, const Count& enabled) {
  const bool routes = keys.flag({enabled.keys, false});
  return LayerKinds(num_layers, routes ? LayerKind::kScored : LayerKind::kDense);
}

LayerKinds after_dense(const Keys& keys, int64_t num_layers, const Count& first) {
  if (keys.has(kTypes)) return from_types(keys, kTypes, num_layers);
  const int64_t dense = std::clamp<int64_t>(keys.count(first, first.otherwise), 0, num_layers);
  LayerKinds kinds;
  if (keys.is_list(kFrequency)) {
    kinds = where_positive(keys, kFrequency, num_layers);
  } else {
    const int64_t step = period(keys, {kFrequency, 1});
    kinds = where(num_layers, [&](int64_t layer) { return layer % step == 0; });
  }
  std::fill_n(kinds.begin(), dense, LayerKind::kDense);
  return kinds;
}

LayerKinds listed(const Keys& keys, int64_t num_layers, const Count& first) {
  if (auto kinds = enumerated(keys, num_layers); kinds && !keys.has(kTypes)) return *kinds;
  return after_dense(keys, num_layers, keys.is_list(kFrequency) ? Count{"", 0} : first);
}

LayerKinds sparse_step(const Keys& keys, int64_t num_layers, const Count& first) {
  constexpr std::string_view kDenseList = "mlp_only_layers";
  const int64_t step = period(keys, {"decoder_sparse_step", 1});
  const auto list = keys.has(kDenseList) ? keys.counts(kDenseList) : std::vector<int64_t>();
  const std::set<int64_t> dense(list.begin(), list.end());
  const int64_t start = keys.has(kDenseList) ? 0 : keys.count(first);
  return where(num_layers, [&](int64_t layer) {
    return layer >= start && !dense.contains(layer) && (layer + 1) % step == 0;
  });
}

LayerKinds after_hashed(const Keys& keys, int64_t num_layers, const Count& first) {
  if (keys.has(kTypes))
    return from_two_types(keys, kTypes, num_layers, "moe", "hash_moe", LayerKind::kHashed);
  LayerKinds kinds(num_layers, LayerKind::kScored);
  std::fill_n(kinds.begin(), std::min(keys.count(first, first.otherwise), num_layers),
              LayerKind::kHashed);
  return kinds;
}

LayerKinds dots_vision_layers(const Keys& keys, int64_t num_layers, const Count&) {
  constexpr std::string_view kPyramid = "pyramid_num_routed";
  return keys.has(kPyramid) ? where_positive(keys, kPyramid, num_layers)
                            : from_types(keys, kTypes, num_layers);
}

// The multimodal model may give each bound twice: for text, then for images.
LayerKinds ernie_layers(const Keys& keys, int64_t num_layers, const Count& first) {
  const int64_t step = period(keys, {"moe_layer_interval", 1});
  const int64_t start = keys.count(first);
  const int64_t last = keys.count({"moe_layer_end_index.0", -1});
  if (keys.has(kTypes)) return from_types(keys, kTypes, num_layers);
  return where(num_layers, [&](int64_t layer) {
    return (layer + 1) % step == 0 && layer >= start && (last == -1 || layer <= last);
  });
}

LayerKinds hunyuan_layers(const Keys& keys, int64_t num_layers, const Count& experts) {
  const int64_t first = keys.count({"moe_layer_num_skipped", 0});
  return where(num_layers, [&](int64_t layer) {
    return layer >= first && keys.at_layer(layer).count(experts) > 1;
  });
}

LayerKinds jamba_layers(const Keys& keys, int64_t num_layers, const Count& experts) {
  const int64_t step = period(keys, {"expert_layer_period", 2});
  const int64_t offset = keys.count({"expert_layer_offset", 1});
  const bool several = keys.count(experts, 0) > 1;
  return where(num_layers, [&](int64_t layer) { return several && layer % step == offset; });
}

LayerKinds llama4_layers(const Keys& keys, int64_t num_layers, const Count&) {
  if (keys.has("moe_layers")) return among(num_layers, keys.counts("moe_layers"));
  const int64_t step = period(keys, {"interleave_moe_layer_step", 1});
  return where(num_layers, [&](int64_t layer) { return (layer + 1) % step == 0; });
}

LayerKinds mistral_layers(const Keys& keys, int64_t num_layers, const Count&) {
  const int64_t step = period(keys, {"moe.route_every_n", 1});
  const int64_t first = keys.count({"moe.first_k_dense_replace", 0}, 0);
  return where(num_layers, [&](int64_t layer) { return layer >= first && layer % step == 0; });
}

LayerKinds nomic_layers(const Keys& keys, int64_t num_layers, const Count&) {
  const int64_t step = keys.count({"moe_every_n_layers", 0}, 0);
  return where(num_layers, [&](int64_t layer) { return step > 0 && layer % step == 1; });
}

LayerKinds olmo_layers(const Keys& keys, int64_t num_layers, const Count&) {
  constexpr std::string_view kDenseList = "dense_layers_indices";
  const auto list = keys.has(kDenseList) ? keys.counts(kDenseList) : std::vector<int64_t>{0};
  const std::set<int64_t> dense(list.begin(), list.end());
  return where(num_layers, [&](int64_t layer) { return !dense.contains(layer); });
}

LayerKinds nemotron_pattern(const Keys& keys, std::string_view lists, const Word& letters) {
  const auto from = [&](std::string_view key, const auto& entries, auto routes) {
    const auto count = static_cast<int64_t>(entries.size());
    if (count > kMaxLayers) keys.reject(key, fmt::format("wanted at most {} layers", kMaxLayers));
    return where(count, [&](int64_t layer) { return routes(entries[layer]); });
  };
  if (keys.has(lists)) {
    return from(lists, keys.words(lists), [](std::string_view type) {
      return type == "moe" || type.starts_with("shortcut_moe");
    });
  }
  return from(letters.keys, keys.word(letters), [](char letter) { return letter == 'E'; });
}

LayerKinds nemotron_layers(const Keys& keys, int64_t, const Count&) {
  return nemotron_pattern(keys, "layer_types layers_block_type",
                          {"hybrid_override_pattern", "ME*-"});
}

}  // namespace moe_router::model
