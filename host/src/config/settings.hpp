// What a moer_config holds, and the top-level keys that change it.
#pragma once

#include "config/config.hpp"
#include "config/routing_table.hpp"
#include "config/yaml.hpp"
#include "text/json.hpp"

namespace moe_router::config {

// It is read when the config is resolved, because `layer` may come later.
struct ModelSource {
  std::string origin;  // the absolute path, or the name of `json`
  std::optional<std::string> json;
};

}  // namespace moe_router::config

struct moer_config {
  moe_router::ResolvedConfig plain;  // all but `routing`
  std::vector<std::filesystem::path> added_plugin_dirs;
  moe_router::config::StatedRouting routing;
  std::optional<moe_router::config::ModelSource> model;
  std::optional<int64_t> layer;
  std::string layer_where;
  std::string origin;  // the first file or text, which answers for missing keys
};

namespace moe_router::config {

// Where a document came from.
struct Source {
  Origin origin;
  std::filesystem::path folder;  // relative paths start here; empty for the working directory
  bool may_load_code = true;
};

std::vector<std::string_view> top_level_keys();

void apply(moer_config& config, const YamlNode& document, const Source& source);

// Applies one dotted key and the YAML text of its value.
void apply_one(moer_config& config, std::string_view key, std::string_view value);

// Takes a config.json or a model's folder, which must exist.
void set_model(moer_config& config, const std::filesystem::path& path, const std::string& where);

// A JSON object that `apply` reads back. It leaves out `routing` if that is zeroed.
Json config_json(const ResolvedConfig& config);

}  // namespace moe_router::config
