// Opens a plugin's library, and calls into its table.
#pragma once

#include <array>
#include <filesystem>

#include "config/config.hpp"
#include "moe_router/kit/error.hpp"
#include "moe_router/plugin.h"

namespace moe_router {

// All that needs a gate.
constexpr moer_uses kGateUses =
    MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT | MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS;

// The library's table in this release's size: slots that it lacks are NULL, and the required ones
// are there. The library stays loaded for good. An Error gives the reason, and not the path.
moer_plugin load_plugin(const std::filesystem::path& path);

// Calls a slot that ends in a moer_error*, and throws what it reports.
template <class Slot, class... Arguments>
void call_slot(Slot slot, Arguments... arguments) {
  std::array<char, 2048> message{};
  moer_error error{sizeof(error), message.data(), message.size() - 1};
  const moer_status status = slot(arguments..., &error);
  if (status == MOER_OK) return;
  throw Error(status,
              message[0] != '\0' ? printable(message.data()) : "the backend gave no reason");
}

// A config's device index and options as a plugin takes them. It borrows from the config.
class DeviceArgs {
 public:
  DeviceArgs(const moer_plugin& table, const ResolvedConfig& config, const moer_stream* stream);
  DeviceArgs(const DeviceArgs&) = delete;
  DeviceArgs& operator=(const DeviceArgs&) = delete;

  [[nodiscard]] const moer_device_args* get() const { return &args_; }

 private:
  std::vector<const char*> keys_;
  std::vector<const char*> values_;
  moer_device_args args_{};
};

// What the backend serves, of what this release knows. Throws if it cannot run here.
kit::Served probe_plugin(const moer_plugin& table, const DeviceArgs& device, bool automatic);

}  // namespace moe_router
