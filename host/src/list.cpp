// The C API: listing the plugins on a config's search path.
#include "discovery.hpp"
#include "handles.hpp"
#include "json_tree.hpp"

using namespace moe_router;

namespace {

Json probed_entry(const PluginFile& file, const ResolvedConfig& config) {
  Json device;
  kit::Served served;
  try {
    const moer_plugin table = load_plugin(file.path);
    device = table.device;
    // The config's device index and options would mean nothing to another device's backend.
    const bool configured = table.device == config.device ||
                            std::ranges::find(config.backends, file.name) != config.backends.end();
    served = probe_plugin(table, DeviceArgs(table, configured ? config : ResolvedConfig{}, nullptr),
                          false);
  } catch (const Error& failure) {
    if (failure.status() == MOER_OUT_OF_MEMORY) throw;
    Json entry = JsonTree::object_of({"name", "path", "available", "device", "reason"});
    entry["available"] = false;
    entry["device"] = device;
    entry["reason"] = failure.what();
    return entry;
  }
  Json entry = JsonTree::object_of({"name", "path", "available", "device", "serves", "settings"});
  entry["available"] = true;
  entry["device"] = device;
  entry["serves"] = kit::names_of_uses(served.uses);
  entry["settings"] = kit::names_of_settings(served.settings);
  return entry;
}

}  // namespace

moer_status moer_list_backends(const moer_config* config, int32_t probe, char** json,
                               moer_error* error) {
  return kit::guarded(error, [&] {
    required(json, "json") = nullptr;
    const ResolvedConfig resolved = resolve(required(config, "config"), false);
    JsonTree entries(Json::array());
    for (const PluginFile& file : SearchPath(resolved.plugin_dirs).list()) {
      Json& entry =
          entries.root.emplace_back(probe != 0 ? probed_entry(file, resolved) : Json::object());
      entry["name"] = file.name;
      entry["path"] = file.path.string();
    }
    *json = hand_out(json_text(entries.root));
  });
}
