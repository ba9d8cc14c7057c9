#include "config_options.hpp"

#include <filesystem>
#include <limits>

#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

// A path may hold characters that mean something in YAML, and names may come as a list.
std::string backend_as_yaml(const std::string& backend) {
  if (backend.starts_with('[') || backend.find_first_of("/,") == std::string::npos) return backend;
  std::error_code unreadable;
  if (std::filesystem::exists(backend, unreadable)) {
    return json_for_yaml(backend);
  }
  std::vector<std::string> items;
  for (const std::string_view item : split(backend, ',')) {
    if (!trimmed(item).empty()) items.push_back(json_for_yaml(trimmed(item)));
  }
  return "[" + joined(items) + "]";
}

}  // namespace

Options ConfigOptions::options(bool needs_routing, const Options& own) {
  Options all{text("CONFIG", "PATH",
                   "A shipped config's name, a YAML config, a config.json or a model's folder",
                   path)};
  all.front().required = needs_routing;
  all.insert(all.end(), own.begin(), own.end());
  if (needs_routing) {
    all.push_back(integer("--layer", "N", "The model's layer, counted from 0", layer, 0,
                          std::numeric_limits<int32_t>::max()));
  }
  all.push_back(text("--device", "DEVICE", "cpu (the default), cuda, cuda:1, xpu, ...", device));
  all.push_back(
      text("--backend", "NAME", "auto, or names and paths in order of preference", backend));
  all.push_back({"--with", "PATH", "A config to apply after CONFIG, such as a device's",
                 [this](const std::string& more) { more_paths.push_back(more); }, true});
  all.push_back({"--set", "KEY=VALUE", "One setting, such as threads=1 or routing.top_k=4",
                 [this](const std::string& setting) {
                   if (setting.find('=') == std::string::npos) {
                     throw WrongCall("--set is " + in_quotes(setting) + ", wanted KEY=VALUE");
                   }
                   settings.push_back(setting);
                 },
                 true});
  return all;
}

Config ConfigOptions::load() const {
  Config config;
  if (!path.empty()) config.load(path);
  for (const std::string& more : more_paths) config.load(more);
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    config.set(std::string(trimmed(setting.substr(0, equals))), setting.substr(equals + 1));
  }
  if (!device.empty()) config.set("device", device);
  if (!backend.empty()) config.set("backend", backend_as_yaml(backend));
  if (layer >= 0) config.set("layer", std::to_string(layer));
  return config;
}

}  // namespace moe_router::cli
