#pragma once

#include <string>
#include <string_view>

#include "moe_router/types.h"

namespace moe_router::config {

// The bit for one name of the `uses:` list.
moer_uses parse_use(std::string_view name, const std::string& where);

}  // namespace moe_router::config
