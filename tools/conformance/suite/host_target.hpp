// Runs cases through the host library.
#pragma once

#include "driver/call.hpp"
#include "moe_router/router.hpp"

namespace moe_router::conformance {

// The router must outlive the target.
Target host_target(const Router& router);

}  // namespace moe_router::conformance
