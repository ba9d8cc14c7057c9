// Drives a plugin's table where the host library is not at hand.
#pragma once

#include <utility>

#include "conformance/reference/call.hpp"
#include "moe_router/plugin.h"

namespace moe_router::conformance {

using BackendOptions = std::vector<std::pair<std::string, std::string>>;

// Creates a backend for the case. A refusal or a failure, now or later, throws moe_router::Error.
Target plugin_target(const moer_plugin& plugin, const Case& test,
                     const BackendOptions& options = {}, const moer_stream* stream = nullptr);

}  // namespace moe_router::conformance
