// Resolving a config, and its part of the C API.
#include "config/config.hpp"

#include <fmt/format.h>

#include "config/settings.hpp"
#include "config/shipped.hpp"
#include "config/uses.hpp"
#include "model/model.hpp"
#include "moe_router/kit/settings.hpp"
#include "refuse.hpp"

namespace moe_router {
namespace config {
namespace {

namespace fs = std::filesystem;

std::optional<Model> model_of(const moer_config& config) {
  if (!config.model) {
    if (config.layer)
      refuse_at(config.layer_where, "layer needs a model, and the config names none");
    return std::nullopt;
  }
  const auto& [origin, json] = *config.model;
  return json ? parse_model(*json, origin, config.layer) : read_model(origin, config.layer);
}

moer_routing routing_of(const moer_config& config, const std::optional<Model>& model) {
  const std::string origin = config.origin.empty() ? "config" : config.origin;
  if (!model && config.routing.empty()) {
    refuse_at(origin, "no routing settings: wanted a `routing:` block or a `model:`");
  }
  StatedRouting stated = config.routing;
  if (!model) return complete(stated, origin);
  for (const auto& [key, text] : model->routing) {
    if (config.routing.contains(key)) continue;
    YamlNode entry;
    entry.kind = YamlNode::Kind::kScalar;
    entry.key = key;
    entry.text = text;
    state(stated, entry, model->origin);
  }
  return complete(stated, model->origin);
}

void add_routing(ResolvedConfig& resolved, const moer_config& config,
                 const std::optional<Model>& model) {
  resolved.routing = routing_of(config, model);
  if (model && !resolved.gate_scale && model->gate_scale != 1) {
    resolved.gate_scale = model->gate_scale;
  }
}

std::string describe_config(const moer_config& config) {
  ResolvedConfig resolved = resolve(config, false);
  const std::optional<Model> model = model_of(config);
  if (model || !config.routing.empty()) add_routing(resolved, config, model);
  return json_for_yaml(
      {{"config", config_json(resolved)}, {"model", model ? model->description : Json()}});
}

void apply_text(moer_config& config, std::string_view text, const Source& source) {
  const YamlNode document = parse_yaml(text, source.origin);
  if (document.absent())
    refuse_at(source.origin.name, "the config is empty, wanted `key: value` lines");
  apply(config, document, source);
  if (config.origin.empty()) config.origin = source.origin.name;
}

void load_shipped(moer_config& config, const std::string& name) {
  std::vector<std::string_view> names;
  for (const ShippedConfig& shipped : shipped_configs()) {
    if (shipped.name == name) return apply_text(config, shipped.yaml, {{name}, {}});
    names.push_back(shipped.name);
  }
  refuse_at(name,
            "cannot read it: No such file or directory. The shipped configs are " + joined(names));
}

// A downloaded config.json may hold anything, and in a hub's cache its real name is a hash.
// So the name alone decides what a file may do.
void load(moer_config& config, const fs::path& path) {
  const std::string extension = lower_case(path.extension().string());
  std::error_code unreadable;  // read_bytes says why
  if (extension == ".json" || fs::is_directory(path, unreadable)) {
    return set_model(config, path, "model");
  }
  const bool is_yaml = extension == ".yaml" || extension == ".yml";
  if (!is_yaml && !path.has_parent_path() && !is_there(path)) {
    return load_shipped(config, path);
  }
  std::string text = read_bytes(path, is_yaml ? kMaxYamlBytes : kMaxModelConfigBytes);
  const size_t first = text.find_first_not_of("\xEF\xBB\xBF \t\r\n");
  if (!is_yaml && first != std::string::npos && text[first] == '{') {
    config.model = ModelSource{path, std::move(text)};
    return;
  }
  check_size(text.size(), kMaxYamlBytes, path);
  const Origin origin{path};
  apply_text(config, text, {origin, path.parent_path(), is_yaml});
}

std::string_view bounded(const char* text, uint64_t size, size_t max_bytes, const char* origin) {
  check_size(size, max_bytes, origin);
  return size == 0 ? "" : std::string_view(&required(text, "the text"), size);
}

// A change that fails leaves the config as it was.
template <class Change>
moer_status change(moer_config* config, moer_error* error, const Change& make_change) {
  return kit::guarded(error, [&] {
    moer_config changed = required(config, "config");
    make_change(changed);
    *config = std::move(changed);
  });
}

}  // namespace
}  // namespace config

ResolvedConfig resolve(const moer_config& config, bool need_routing) {
  ResolvedConfig resolved = config.plain;
  resolved.plugin_dirs.insert(resolved.plugin_dirs.end(), config.added_plugin_dirs.begin(),
                              config.added_plugin_dirs.end());
  if (!need_routing) return resolved;
  config::add_routing(resolved, config, config::model_of(config));
  config::check_uses(resolved.uses.value_or(0), resolved.routing);
  return resolved;
}

char* hand_out(std::string_view text) {
  char* copy = new char[text.size() + 1];
  copy[text.copy(copy, text.size())] = '\0';
  return copy;
}

}  // namespace moe_router

using namespace moe_router;
using namespace moe_router::config;

void moer_text_destroy(char* text) { delete[] text; }

void moer_routing_defaults(moer_routing* routing) {
  if (routing != nullptr) kit::fill(*routing, kit::routing_defaults());
}

moer_status moer_config_create(moer_config** config, moer_error* error) {
  return kit::guarded(error, [&] {
    required(config, "config") = nullptr;
    *config = new moer_config();
  });
}

void moer_config_destroy(moer_config* config) { delete config; }

moer_status moer_config_load(moer_config* config, const char* path, moer_error* error) {
  return change(config, error, [&](moer_config& next) { load(next, &required(path, "path")); });
}

moer_status moer_config_parse(moer_config* config, const char* yaml, uint64_t size,
                              const char* origin, moer_error* error) {
  return change(config, error, [&](moer_config& next) {
    const char* name = origin == nullptr ? "config" : origin;
    const Origin named{name};
    apply_text(next, bounded(yaml, size, kMaxYamlBytes, name), {named, {}});
  });
}

moer_status moer_config_parse_model(moer_config* config, const char* json, uint64_t size,
                                    const char* origin, moer_error* error) {
  return change(config, error, [&](moer_config& next) {
    const char* name = origin == nullptr ? "config.json" : origin;
    next.model = ModelSource{name, std::string(bounded(json, size, kMaxModelConfigBytes, name))};
  });
}

moer_status moer_config_set(moer_config* config, const char* key, const char* value,
                            moer_error* error) {
  return change(config, error, [&](moer_config& next) {
    apply_one(next, &required(key, "key"), &required(value, "value"));
  });
}

moer_status moer_config_set_routing(moer_config* config, const moer_routing* routing,
                                    moer_error* error) {
  return change(config, error, [&](moer_config& next) {
    const char* name = "moer_routing";
    next.routing = state_all(kit::adopt(required(routing, "routing"), name), name);
  });
}

moer_status moer_config_add_plugin_dir(moer_config* config, const char* path, moer_error* error) {
  // Not through `change`, whose copy would make many calls quadratic.
  return kit::guarded(error, [&] {
    moer_config& changed = required(config, "config");
    if (required(path, "path") == '\0') refuse_at("plugin folder", "the path is empty");
    changed.added_plugin_dirs.push_back(std::filesystem::absolute(path));
  });
}

moer_status moer_config_routing(const moer_config* config, moer_routing* routing,
                                moer_error* error) {
  return kit::guarded(error, [&] {
    const uint64_t size = required(routing, "routing").struct_size;
    if (size <= sizeof(uint64_t) || size > kit::kMaxStructSize) {
      refuse_at("moer_routing",
                fmt::format("struct_size is {}, wanted {}", size, sizeof(moer_routing)));
    }
    kit::fill(*routing, resolve(required(config, "config")).routing);
  });
}

moer_status moer_config_describe(const moer_config* config, char** json, moer_error* error) {
  return kit::guarded(error, [&] {
    required(json, "json") = nullptr;
    *json = hand_out(describe_config(required(config, "config")));
  });
}
