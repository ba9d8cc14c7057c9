#include "model/model.hpp"

#include <fmt/format.h>

#include "model/describe.hpp"
#include "model/folder.hpp"
#include "moe_router/kit/error.hpp"
#include "text/text.hpp"

namespace moe_router {
namespace {

using namespace model;

std::optional<Model> try_reading(const Identified& model, std::optional<int64_t> layer,
                                 const std::string& folder) {
  try {
    return describe(model, layer, folder);
  } catch (const Error&) {
    return {};
  }
}

Model with_note(Model model, const std::string& note) {
  model.description["notes"].push_back(note);
  return model;
}

// Where `model_type` and `architectures` name two families that route differently, we follow the
// engines, and `architectures` wins unless the keys don't fit its family.
Model read_keys(const Keys& config, std::optional<int64_t> layer, const std::string& folder) {
  const Identified by_class = identify(config, GoBy::kArchitectures);
  if (by_class.overruled.empty()) return describe(by_class, layer, folder);

  const Identified by_type = identify(config, GoBy::kModelType);
  if (by_type.overruled.empty() && by_type.family == by_class.family) {
    return describe(by_type, layer, folder);
  }
  const std::string both =
      fmt::format("model_type is {}, but architectures names {}", in_quotes(by_class.overruled),
                  in_quotes(by_class.architecture));
  std::optional<Model> model = try_reading(by_class, layer, folder);
  if (!model)
    return with_note(describe(by_type, layer, folder), both + ", which its keys don't fit");
  if (by_type.family != by_class.family) {
    std::optional<Model> rival = try_reading(by_type, layer, folder);
    if (rival && rival->routing == model->routing) return *std::move(rival);
  }
  return with_note(*std::move(model), both + ", which counts");
}

Model from_text(std::string_view text, const std::string& origin, std::optional<int64_t> layer,
                const std::string& folder) {
  const Keys keys = Keys::parse(text, origin);
  Model model = read_keys(keys, layer, folder);
  model.origin = origin;
  constexpr std::string_view kWeights = "transformers_weights";
  model.description["weights"] = keys.has(kWeights) ? Json(keys.word({kWeights})) : Json();
  model.description["files"] = Json::array();
  return model;
}

}  // namespace

Model parse_model(std::string_view json, const std::string& origin, std::optional<int64_t> layer) {
  check_size(json.size(), kMaxModelConfigBytes, origin);
  return from_text(json, printable(origin), layer, "");
}

Model read_model(const std::filesystem::path& file_or_folder, std::optional<int64_t> layer) {
  const ConfigFiles files = find_config(file_or_folder);
  Model model = from_text(read_bytes(files.config, kMaxModelConfigBytes),
                          printable(files.config.string()), layer, files.config.parent_path());
  model.description["files"].push_back(files.config);
  if (!files.ref.empty()) model.description["files"].push_back(files.ref);
  return model;
}

}  // namespace moe_router
