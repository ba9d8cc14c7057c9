// Drives a plugin's table where the host library is not at hand.
#pragma once

#include <utility>

#include "driver/call.hpp"
#include "moe_router/plugin.h"

namespace moe_router::conformance {

using BackendOptions = std::vector<std::pair<std::string, std::string>>;

// Creates a backend for the case. A refusal or a failure, now or later, throws moe_router::Error.
Target plugin_target(const moer_plugin& plugin, const Case& test,
                     const BackendOptions& options = {}, const moer_stream* stream = nullptr);

// ---- Its parts ----

struct DeviceChoice {
  BackendOptions options = {};
  const moer_stream* stream = nullptr;
  int64_t index = -1;
};

// The optional tensors that the backend declares.
moer_uses probe_backend(const moer_plugin& plugin, const DeviceChoice& device);
std::shared_ptr<moer_backend> create_backend(const moer_plugin& plugin, const DeviceChoice& device,
                                             const moer_routing& routing, moer_uses uses);
Target backend_target(const moer_plugin& plugin, const std::shared_ptr<moer_backend>& backend,
                      const moer_stream* stream);

}  // namespace moe_router::conformance
