#include "model/identify.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model/names.hpp"
#include "text/text.hpp"

namespace moe_router::model {
namespace {

constexpr std::string_view kType = "model_type";
constexpr std::string_view kArchitectures = "architectures";

constexpr std::string_view kTextConfigs = "text_config thinker_config llm_config language_config";

std::optional<Keys> text_config(const Keys& keys) {
  for (const auto key : split(kTextConfigs)) {
    if (auto child = keys.child(key)) return child;
  }
  return {};
}

bool mentions_experts(const Keys& keys) {
  return std::ranges::any_of(keys.names(), [](const std::string& name) {
    return name.find("expert") != std::string::npos || name.find("moe") != std::string::npos ||
           name == "block_configs";
  });
}

bool is_known(std::string_view type) {
  return find_family(type) != nullptr || find_alias(type) != nullptr ||
         find_refusal(type) != nullptr;
}

// Other publishers' params.json has `dim` too, but counts its experts under other keys.
bool is_mistral_params(const Keys& keys) {
  return keys.has("dim") && keys.has("n_layers") && (keys.has("moe") || !mentions_experts(keys));
}

[[noreturn]] void refuse_unknown(const Keys& keys, std::string_view type) {
  if (type.empty()) {
    keys.reject(kType,
                "and `architectures` names no family that we know; wanted either, as in a "
                "Hugging Face config");
  }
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

class Search {
 public:
  explicit Search(GoBy preferred) : preferred_(preferred) {}

  // What one object says that it is, or "".
  std::string_view type_of(const Keys& keys) {
    const std::string_view stated = keys.has(kType) ? keys.word({kType}) : "";
    if (preferred_ == GoBy::kModelType && is_known(stated)) return stated;
    if ((stated.empty() || stated == "transformer") && is_mistral_params(keys))
      return kMistralParamsType;
    // Some dense models share a class with their MoE siblings.
    const bool dense = !stated.empty() && !mentions_experts(keys) && !text_config(keys);
    if (dense || !keys.is_list(kArchitectures)) return stated;
    for (const std::string_view architecture : keys.words(kArchitectures)) {
      const std::string_view type = type_of_architecture(architecture);
      if (type.empty()) continue;
      if (!stated.empty() && type != stated) {
        architecture_ = architecture;
        overruled_ = stated;
      }
      return type;
    }
    return stated;
  }

  // Steps down through multimodal wrappers to the text model.
  Identified text_model(const Keys& keys, std::string_view type) {
    if (const Refusal* refusal = find_refusal(type)) {
      keys.fail(
          fmt::format("moe-router can't express how {} picks experts: {}", type, refusal->reason),
          MOER_UNSUPPORTED);
    }
    const Family* family = find_family(type);
    if (family != nullptr && mentions_experts(keys)) {
      if (keys.is_object(kTextConfigs)) passed_over_.push_back(*text_config(keys));
      return found(keys, *family);
    }
    const std::optional<Keys> text = text_config(keys);
    if (text) passed_over_.push_back(keys);
    if (family != nullptr) return found(text.value_or(keys), *family);

    const Alias* alias = find_alias(type);
    if (text) {
      const bool asks_text = alias == nullptr || alias->takes_any_text;
      const std::string_view inner = asks_text ? type_of(*text) : "";
      if (!inner.empty()) return text_model(*text, inner);
      if (alias == nullptr) refuse_unknown(*text, type);
      return text_model(*text, alias->text_type);
    }
    if (alias == nullptr) refuse_unknown(keys, type);
    if (!mentions_experts(keys)) {
      keys.fail(fmt::format("this {} config has no text_config, and names no experts", type));
    }
    return text_model(keys, alias->text_type);
  }

 private:
  [[nodiscard]] Identified found(const Keys& keys, const Family& family) const {
    return {keys, &family, architecture_, overruled_, passed_over_};
  }

  GoBy preferred_;
  std::vector<Keys> passed_over_;
  std::string_view architecture_;
  std::string_view overruled_;
};

}  // namespace

Identified identify(const Keys& config, GoBy preferred) {
  Search search(preferred);
  return search.text_model(config, search.type_of(config));
}

}  // namespace moe_router::model
