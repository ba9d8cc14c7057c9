// What a backend must refuse. The host would refuse most of it first, so this asks the table.
#pragma once

#include "driver/plugin_target.hpp"

namespace moe_router::conformance {

struct RefusalReport {
  int checks = 0;
  std::string fault;  // empty if all passed
};

// `device` and `routing` must be ones that the backend accepts.
RefusalReport check_refusals(const moer_plugin& plugin, const DeviceChoice& device,
                             const moer_routing& routing);

}  // namespace moe_router::conformance
