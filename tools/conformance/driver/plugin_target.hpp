// Drives a plugin's table where the host library is not at hand.
#pragma once

#include <utility>

#include "driver/call.hpp"
#include "moe_router/plugin.h"

namespace moe_router::conformance {

using BackendOptions = std::vector<std::pair<std::string, std::string>>;

struct DeviceChoice {
  BackendOptions options = {};
  const moer_stream* stream = nullptr;
  int64_t index = -1;
  bool exact_gate = false;
};

// What the backend declares. Its settings are 0 if it was written for ABI 1.0.
kit::Served probe_backend(const moer_plugin& plugin, const DeviceChoice& device);
std::shared_ptr<moer_backend> create_backend(const moer_plugin& plugin, const DeviceChoice& device,
                                             const moer_routing& routing, moer_uses uses);
Target backend_target(const moer_plugin& plugin, const std::shared_ptr<moer_backend>& backend,
                      const moer_stream* stream);

// Creates a backend for the case. A refusal or a failure, now or later, throws moe_router::Error.
template <class Args>
Target plugin_target(const moer_plugin& plugin, const CaseOf<Args>& test,
                     const BackendOptions& options = {}, const moer_stream* stream = nullptr) {
  const DeviceChoice device{.options = options, .stream = stream, .exact_gate = test.exact_gate};
  return backend_target(plugin, create_backend(plugin, device, test.routing, test.uses()), stream);
}

}  // namespace moe_router::conformance
