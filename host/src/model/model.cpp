#include "model/model.hpp"

#include <fmt/format.h>

#include "model/describe.hpp"
#include "model/folder.hpp"
#include "moe_router/kit/error.hpp"
#include "text/text.hpp"

namespace moe_router {
namespace {

using namespace model;

std::optional<Model> try_reading(const Identified& model, std::optional<int64_t> layer) {
  try {
    return describe(model, layer);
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
Model read_keys(const Keys& config, std::optional<int64_t> layer) {
  const Identified by_class = identify(config, GoBy::kArchitectures);
  if (by_class.overruled.empty()) return describe(by_class, layer);

  const Identified by_type = identify(config, GoBy::kModelType);
  if (by_type.overruled.empty() && by_type.family == by_class.family) {
    return describe(by_type, layer);
  }
  const std::string both =
      fmt::format("model_type is {}, but architectures names {}", in_quotes(by_class.overruled),
                  in_quotes(by_class.architecture));
  std::optional<Model> model = try_reading(by_class, layer);
  if (!model) return with_note(describe(by_type, layer), both + ", which its keys don't fit");
  if (by_type.family != by_class.family) {
    std::optional<Model> rival = try_reading(by_type, layer);
    if (rival && rival->routing == model->routing) return *std::move(rival);
  }
  return with_note(*std::move(model), both + ", which counts");
}

}  // namespace

Model parse_model(std::string_view json, const std::string& origin, std::optional<int64_t> layer) {
  const Keys keys = Keys::parse(json, printable(origin));
  Model model = read_keys(keys, layer);
  model.origin = printable(origin);
  constexpr std::string_view kWeights = "transformers_weights";
  model.description["weights"] = keys.has(kWeights) ? Json(keys.word({kWeights})) : Json();
  model.description["files"] = Json::array();
  return model;
}

Model read_model(const std::filesystem::path& file_or_folder, std::optional<int64_t> layer) {
  const ConfigFiles files = find_config(file_or_folder);
  Model model = parse_model(read_bytes(files.config, kMaxModelConfigBytes), files.config, layer);
  model.description["folder"] = files.config.parent_path();
  model.description["files"].push_back(files.config);
  if (!files.ref.empty()) model.description["files"].push_back(files.ref);
  return model;
}

}  // namespace moe_router
