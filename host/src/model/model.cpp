#include "model/model.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "model/families.hpp"
#include "text/text.hpp"

namespace moe_router {
namespace {

using namespace model;

constexpr std::string_view kType = "model_type";

struct Identified {
  Keys keys;
  const Family& family;
};

std::optional<Keys> text_config(const Keys& keys) {
  for (const auto key : {"text_config", "thinker_config", "llm_config", "language_config"}) {
    if (auto child = keys.child(key)) return child;
  }
  return {};
}

bool mentions_experts(const Keys& keys) {
  const auto names = keys.names();
  return std::any_of(names.begin(), names.end(), [](const std::string& name) {
    return name.find("expert") != std::string::npos || name.find("moe") != std::string::npos;
  });
}

[[noreturn]] void refuse_unknown(const Keys& keys, std::string_view type) {
  if (type.empty()) keys.reject(kType, "wanted the model's family, as in a Hugging Face config");
  if (!mentions_experts(keys)) {
    keys.fail(
        fmt::format("{} is a dense model, or of an unknown family: its config names no experts",
                    in_quotes(type)));
  }
  keys.fail(fmt::format("{} is an unknown family, and its keys alone don't tell how it picks "
                        "experts; write its `routing:` block in a YAML config",
                        in_quotes(type)),
            MOER_UNSUPPORTED);
}

std::string_view type_of(const Keys& keys) { return keys.has(kType) ? keys.word({kType}) : ""; }

// Steps down through multimodal wrappers to the text model.
Identified identify(const Keys& keys, std::string_view type) {
  if (const Family* family = find_family(type)) return {keys, *family};
  if (const Refusal* refusal = find_refusal(type)) {
    keys.fail(
        fmt::format("moe-router can't express how {} picks experts: {}", type, refusal->reason),
        MOER_UNSUPPORTED);
  }
  const Wrapper* wrapper = find_wrapper(type);
  if (const auto text = text_config(keys)) {
    const bool own_type = wrapper == nullptr || (wrapper->takes_any_text && text->has(kType));
    if (own_type && !text->has(kType) && !type.empty()) refuse_unknown(*text, type);
    return identify(*text, own_type ? type_of(*text) : wrapper->text_type);
  }
  if (wrapper == nullptr) refuse_unknown(keys, type);
  // Older multimodal configs keep the text model's keys at the top.
  if (!mentions_experts(keys)) {
    keys.fail(fmt::format("this {} config has no text_config, and names no experts", type));
  }
  return identify(keys, wrapper->text_type);
}

LayerKinds kinds_of(const Keys& keys, const Family& family) {
  LayerKinds kinds = layer_kinds(keys, family.sizes.layers, family.layers);
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    if (kinds[layer] != LayerKind::kDense &&
        keys.at_layer(static_cast<int64_t>(layer)).count(family.experts, 0) == 0) {
      kinds[layer] = LayerKind::kDense;
    }
  }
  return kinds;
}

std::vector<int64_t> layers_that_are(const LayerKinds& kinds, LayerKind one, LayerKind other) {
  std::vector<int64_t> layers;
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    if (kinds[layer] == one || kinds[layer] == other) layers.push_back(static_cast<int64_t>(layer));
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
  return fmt::format("{}", fmt::join(parts, ", "));
}

class Reader {
 public:
  explicit Reader(const Identified& model)
      : keys_(model.keys),
        family_(model.family),
        kinds_(kinds_of(keys_, family_)),
        routed_(layers_that_are(kinds_, LayerKind::kScored, LayerKind::kHashed)) {
    if (routed_.empty()) {
      keys_.fail(fmt::format("this {} model is dense: none of its layers has experts",
                             family_.model_type));
    }
  }

  [[nodiscard]] Routing routing_of(int64_t layer) const {
    if (layer < 0 || layer >= std::ssize(kinds_)) {
      keys_.fail(fmt::format("there is no layer {}: this model's layers are 0-{}", layer,
                             kinds_.size() - 1));
    }
    if (kinds_[layer] == LayerKind::kDense) {
      keys_.fail(
          fmt::format("layer {} is dense; the layers with experts are {}", layer, spans(routed_)));
    }
    Routing routing =
        apply_rule(keys_.at_layer(layer), family_.experts, family_.top_k, family_.rule);
    if (kinds_[layer] == LayerKind::kHashed) routing.use_correction_bias = false;
    return routing;
  }

  [[nodiscard]] Routing common_routing() const {
    auto layers = layers_that_are(kinds_, LayerKind::kScored, LayerKind::kScored);
    if (layers.empty()) layers = routed_;
    const Routing first = routing_of(layers.front());
    for (const int64_t layer : layers) {
      if (routing_of(layer) == first) continue;
      keys_.fail(
          fmt::format("layers {} and {} route differently: choose one with `layer` (--layer)",
                      layers.front(), layer));
    }
    return first;
  }

  [[nodiscard]] Json describe(const Routing& routing, std::optional<int64_t> layer,
                              const std::string& folder) const {
    std::vector<std::string> notes = ignored_keys(keys_, routing);
    if (layer && !family_.tensors.note.empty()) notes.emplace_back(family_.tensors.note);
    const double gate_scale = keys_.number(family_.tensors.gate_scale);
    if (gate_scale != 1) {
      notes.push_back(fmt::format(
          "the gate's output is multiplied by gate_scale, {}: the command scales a gate itself, "
          "but logits, and a gate given to the API, must include it",
          gate_scale));
    }
    return {{"family", family_.model_type},
            {"folder", folder.empty() ? Json() : Json(folder)},
            {"hidden_size", keys_.count(family_.sizes.hidden)},
            {"num_layers", kinds_.size()},
            {"moe_layers", routed_},
            {"hash_layers", layers_that_are(kinds_, LayerKind::kHashed, LayerKind::kHashed)},
            {"layer", layer ? Json(*layer) : Json()},
            {"tensors", layer ? tensor_names(routing, *layer) : Json()},
            {"gate_scale", gate_scale},
            {"notes", notes}};
  }

 private:
  [[nodiscard]] Json tensor_names(const Routing& routing, int64_t layer) const {
    const Tensors& tensors = family_.tensors;
    Json names = Json::object();
    const auto add = [&](const char* role, std::string_view endings) {
      for (const auto ending : split_names(endings)) {
        names[role].push_back(fmt::format("{}.{}.{}", tensors.stack, layer, ending));
      }
    };
    add("gate_weight", tensors.gate_weight);
    add("gate_weight_transposed", tensors.gate_weight_transposed);
    add("gate_bias", tensors.gate_bias);
    add("expert_scale", tensors.expert_scale);
    if (routing.use_correction_bias) {
      add("correction_bias", tensors.correction_bias);
      add("correction_bias_stacked", tensors.correction_bias_stacked);
    }
    if (kinds_[layer] == LayerKind::kHashed) add("token_to_experts", tensors.token_to_experts);
    return names;
  }

  Keys keys_;
  const Family& family_;
  LayerKinds kinds_;
  std::vector<int64_t> routed_;
};

Model from_text(std::string_view text, const std::string& origin, std::optional<int64_t> layer,
                const std::string& folder) {
  const Keys root = Keys::parse(text, origin);
  const Reader reader(identify(root, type_of(root)));
  const Routing routing = layer ? reader.routing_of(*layer) : reader.common_routing();
  return {origin, routing.as_text(), reader.describe(routing, layer, folder)};
}

}  // namespace

Model parse_model(std::string_view json, const std::string& origin, std::optional<int64_t> layer) {
  check_size(json.size(), kMaxModelConfigBytes, origin);
  return from_text(decode_text(json, origin), origin, layer, "");
}

Model read_model(const std::filesystem::path& file_or_folder, std::optional<int64_t> layer) {
  std::error_code unknown;  // read_text says what is wrong with the path
  const bool folder = std::filesystem::is_directory(file_or_folder, unknown);
  const auto path = folder ? file_or_folder / "config.json" : file_or_folder;
  return from_text(read_text(path, kMaxModelConfigBytes), printable(path.string()), layer,
                   absolute(path).parent_path());
}

}  // namespace moe_router
