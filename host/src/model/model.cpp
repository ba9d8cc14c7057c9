#include "model/model.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

#include "moe_router/kit/error.hpp"

namespace moe_router {

Model parse_model(std::string_view json, const std::string& origin, std::optional<int64_t> layer) {
  const auto config = nlohmann::json::parse(json, nullptr, false);
  if (!config.is_object()) throw Error(MOER_INVALID_ARGUMENT, origin + ": not a JSON object");
  const auto value = [&](const char* key) { return config.value(key, nlohmann::json()).dump(); };
  const std::string family = config.value("model_type", "");
  const bool sigmoid = family == "minimax_m2";
  if (!sigmoid && family != "mixtral") {
    throw Error(MOER_UNSUPPORTED, origin + ": unknown model family " + value("model_type"));
  }
  if (layer) throw Error(MOER_UNSUPPORTED, origin + ": layers are not resolved yet");
  return {origin,
          {{"num_experts", value("num_local_experts")},
           {"top_k", value("num_experts_per_tok")},
           {"scoring_func", sigmoid ? "sigmoid" : "softmax"},
           {"renormalize", "true"},
           {"use_correction_bias", sigmoid ? "true" : "false"}},
          nlohmann::json{{"family", family}}.dump()};
}

Model read_model(const std::filesystem::path& file_or_folder, std::optional<int64_t> layer) {
  const auto path = is_directory(file_or_folder) ? file_or_folder / "config.json" : file_or_folder;
  std::ifstream file(path);
  if (!file) throw Error(MOER_INVALID_ARGUMENT, path.string() + ": cannot be opened");
  return parse_model(std::string(std::istreambuf_iterator<char>(file), {}), path.string(), layer);
}

}  // namespace moe_router
