// The C API: listing the plugins on a config's search path.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "discovery.hpp"
#include "handles.hpp"

using namespace moe_router;

namespace {

std::string probe_fields(const PluginFile& file, const ResolvedConfig& config) {
  std::string device = "null";
  try {
    const moer_plugin table = load_plugin(file.path);
    device = json_string(table.device);
    // The config's device index and options would mean nothing to another device's backend.
    const bool configured = table.device == config.device ||
                            std::ranges::find(config.backends, file.name) != config.backends.end();
    const moer_uses serves =
        probe_plugin(table, DeviceArgs(configured ? config : ResolvedConfig{}, nullptr), false);
    return fmt::format(R"(, "available": true, "device": {}, "serves": {})", device,
                       uses_json(serves));
  } catch (const Error& failure) {
    if (failure.status() == MOER_OUT_OF_MEMORY) throw;
    return fmt::format(R"(, "available": false, "device": {}, "reason": {})", device,
                       json_string(failure.what()));
  }
}

}  // namespace

moer_status moer_list_backends(const moer_config* config, int32_t probe, char** json,
                               moer_error* error) {
  return kit::guarded(error, [&] {
    required(json, "json") = nullptr;
    const ResolvedConfig resolved = resolve(required(config, "config"), false);
    std::vector<std::string> entries;
    for (const PluginFile& file : SearchPath(resolved.plugin_dirs).list()) {
      entries.push_back(fmt::format(R"({{"name": {}, "path": {}{}}})", json_string(file.name),
                                    json_string(file.path.string()),
                                    probe != 0 ? probe_fields(file, resolved) : ""));
    }
    *json = hand_out(fmt::format("[{}]", fmt::join(entries, ", ")));
  });
}
