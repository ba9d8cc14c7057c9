#include "checkpoint/layer.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.hpp"
#include "moe_router/kit/dtypes.hpp"
#include "moe_router/kit/error.hpp"
#include "moe_router/kit/view.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

constexpr const char* kGate = "gate_weight";
constexpr const char* kTransposedGate = "gate_weight_transposed";
constexpr const char* kStackedBias = "correction_bias_stacked";

// Multimodal models put all sorts of prefixes before their text model's layers. These words mark
// the other stacks, which have layers of the same numbers.
constexpr std::array kOtherStacks{"mtp", "nextn", "talker", "vision", "visual", "audio"};

bool has_ending(std::string_view name, std::string_view ending) {
  if (!name.ends_with(ending)) return false;
  const std::string_view prefix = name.substr(0, name.size() - ending.size());
  return (prefix.empty() || prefix.ends_with('.')) && !holds_any(prefix, kOtherStacks);
}

std::vector<std::string> names_ending(const TensorFiles& files,
                                      const std::vector<std::string>& endings) {
  std::vector<std::string> names;
  for (const auto& [name, file] : files) {
    for (const std::string& ending : endings) {
      if (has_ending(name, ending)) names.push_back(name);
    }
  }
  return names;
}

[[noreturn]] void refuse_quantized(const std::filesystem::path& file, const std::string& evidence) {
  throw Error(MOER_UNSUPPORTED,
              fmt::format("{}: the gate is quantized: {}. Bring logits, or a gate_weight in F32, "
                          "BF16 or F16",
                          printable(file.string()), evidence));
}

// GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 blocks, MLX and bitsandbytes, by what they store.
void refuse_quantizer_tensors(const TensorFiles& files, const std::vector<std::string>& gates) {
  constexpr std::string_view kWeight = "weight";
  std::vector<std::string> endings;
  for (const std::string& gate : gates) {
    if (!gate.ends_with(kWeight)) continue;
    for (const char* part : {"qweight", "weight_packed", "weight_scale", "weight_scale_inv",
                             "scale", "scales", "weight.absmax", "SCB"}) {
      endings.push_back(gate.substr(0, gate.size() - kWeight.size()) + part);
    }
  }
  for (const std::string& name : names_ending(files, endings)) {
    refuse_quantized(files.at(name), "it comes with " + in_quotes(name));
  }
}

Tensor transposed(const Tensor& tensor) {
  const int64_t rows = tensor.shape[0];
  const int64_t columns = tensor.shape[1];
  const int size = kit::size_of(tensor.dtype);
  Tensor result = zeros(tensor.dtype, {columns, rows});
  for (int64_t at = 0; at < rows * columns; ++at) {
    std::memcpy(&result.bytes[(at % columns * rows + at / columns) * size],
                &tensor.bytes[at * size], size);
  }
  return result;
}

// In f32, so that the product loses next to nothing.
Tensor scaled(const Tensor& tensor, float factor) {
  Tensor result = zeros(MOER_F32, tensor.shape);
  const kit::View from{const_cast<std::byte*>(tensor.bytes.data()), 1, tensor.dtype};
  for (size_t at = 0; at < result.bytes.size() / sizeof(float); ++at) {
    const float value = factor * from.number(static_cast<int64_t>(at));
    std::memcpy(&result.bytes[at * sizeof(value)], &value, sizeof(value));
  }
  return result;
}

}  // namespace

float scale_gate(std::string_view described_config, StoredTensors& tensors) {
  const float factor =
      nlohmann::json::parse(described_config).at("config").value("gate_scale", 1.0F);
  if (factor == 1 || !tensors.contains(kGate)) return 1;
  for (auto& [role, tensor] : tensors) {
    // Any other type is left for the host to refuse.
    if (!kit::holds(kit::kFloat, tensor.dtype) || (role != kGate && role != "gate_bias")) continue;
    tensor.dtype = MOER_F32;
    tensor.read = [read = tensor.read, factor] { return scaled(read(), factor); };
  }
  return factor;
}

std::optional<ModelFolder> model_folder(std::string_view described_config) {
  const auto model = nlohmann::json::parse(described_config).at("model");
  if (model.is_null() || model.at("folder").is_null()) return {};
  // JSON has replaced any byte that is not UTF-8, and then names another folder.
  const std::string folder = model.at("folder");
  if (!is_there(folder)) refuse_at(folder, "the model's path is not UTF-8; rename or link it");
  const auto& named = model.at("weights");
  return ModelFolder(folder, named.is_null() ? "" : named);
}

std::optional<Layer> Layer::of(std::string_view described_config) {
  const auto described = nlohmann::json::parse(described_config);
  const auto& model = described.at("model");
  if (model.is_null() || model.at("layer").is_null()) return {};
  const auto& routing = described.at("config").at("routing");
  Layer layer;
  layer.number_ = model.at("layer");
  layer.folder_ = model_folder(described_config);
  layer.num_experts_ = routing.at("num_experts");
  const bool scores_shared = routing.value("shared_weight_func", "constant") != "constant";
  layer.gate_rows_ =
      layer.num_experts_ + (scores_shared ? routing.at("num_fused_shared_experts").get<int>() : 0);
  layer.top_k_ = routing.at("top_k");
  layer.hidden_size_ = model.at("hidden_size");
  layer.model_has_hash_layers_ = !model.at("hash_layers").empty();
  model.at("notes").get_to(layer.notes_);
  model.at("tensors").get_to(layer.endings_);
  if (layer.has(kTransposedGate)) {
    const Endings& more = layer.endings_[kTransposedGate];
    layer.endings_[kGate].insert(layer.endings_[kGate].end(), more.begin(), more.end());
  }
  return layer;
}

StoredTensors Layer::open(const std::vector<std::string>& roles) const {
  if (roles.empty()) return {};
  if (!folder_) {
    throw Error(MOER_INVALID_ARGUMENT,
                fmt::format("layer {} needs {}, and the model's config came without a folder",
                            number_, joined(roles)));
  }
  // A quantizer's tensors lie beside the weight that they replace.
  std::vector<std::string> modules;
  for (const std::string& role : roles) {
    for (const std::string& name : endings_.at(role))
      modules.push_back(name.substr(0, name.rfind('.')));
  }
  const TensorFiles files = folder_->find_tensors(modules);
  StoredTensors tensors;
  for (const std::string& role : roles) tensors[role] = open_one(files, role);
  return tensors;
}

std::string Layer::find(const TensorFiles& files, const std::string& role) const {
  const Endings& endings = endings_.at(role);
  if (role == kGate) refuse_quantizer_tensors(files, endings);
  const auto names = names_ending(files, endings);
  if (names.empty()) {
    refuse_at(folder_->path(), fmt::format("holds no {} for layer {}: no tensor's name ends in {}",
                                           role, number_, joined(endings, " or ")));
  }
  if (names.size() > 1) {
    refuse_at(folder_->path(),
              fmt::format("both {} and {} could be the {} of layer {}", in_quotes(names[0]),
                          in_quotes(names[1]), role, number_));
  }
  return names.front();
}

StoredTensor Layer::open_one(const TensorFiles& files, const std::string& role) const {
  const std::string name = find(files, role);
  const std::filesystem::path& path = files.at(name);
  const SafetensorsFile file(path);
  if (!file.entries().contains(name)) {
    refuse_at(path, fmt::format("holds no {}, though the index says so", in_quotes(name)));
  }
  const TensorEntry& entry = file.entries().at(name);
  const auto check_shape = [&](const Shape& wanted) {
    if (entry.shape == wanted) return;
    refuse_at(path, fmt::format("{} has shape {}, and the config wants {}", in_quotes(name),
                                entry.shape, wanted));
  };
  const auto is_stored_as = [&](const char* form) {
    return has(form) && !names_ending({{name, path}}, endings_.at(form)).empty();
  };

  if (role == kGate) {
    if (!kit::holds(kit::kFloat, dtype_named(entry.dtype).value_or(0)) && entry.dtype != "F64") {
      refuse_quantized(path,
                       fmt::format("{} has type {}", in_quotes(name), in_quotes(entry.dtype)));
    }
    const bool flip = is_stored_as(kTransposedGate);
    check_shape(flip ? Shape{hidden_size_, gate_rows_} : Shape{gate_rows_, hidden_size_});
    StoredTensor gate = file.tensor(name);
    gate.shape = {gate_rows_, hidden_size_};
    if (flip) gate.read = [read = gate.read] { return transposed(read()); };
    return gate;
  }
  if (role == "token_to_experts") {
    check_shape({entry.shape.empty() ? 1 : entry.shape[0], top_k_});
    return file.tensor(name);
  }
  const int64_t length = role == "gate_bias" ? gate_rows_ : num_experts_;
  if (is_stored_as(kStackedBias)) {
    check_shape({2, length});
  } else if (entry.shape != Shape{1, length}) {  // ERNIE's form, which has only one meaning
    check_shape({length});
  }
  StoredTensor vector = file.tensor(name);
  vector.shape = {length};
  vector.read = [read = vector.read, length] {
    Tensor first_row = read();
    first_row.shape = {length};
    first_row.bytes.resize(length * kit::size_of(first_row.dtype));
    return first_row;
  };
  return vector;
}

}  // namespace moe_router::checkpoint
