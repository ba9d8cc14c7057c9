#pragma once

#include <string>
#include <string_view>

#include "moe_router/types.h"

namespace moe_router::config {

// The bits for one name of the `uses:` list.
moer_uses parse_use(std::string_view name, const std::string& where);

// Refuses a list that names a tensor without what it needs, since no call could pass it.
void check_uses(moer_uses uses, const moer_routing& routing);

}  // namespace moe_router::config
