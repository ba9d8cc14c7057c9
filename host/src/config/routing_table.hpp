// The `routing:` block. One table drives its parsing, checking and printing.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/yaml.hpp"
#include "moe_router/types.h"
#include "text/json.hpp"

namespace moe_router::config {

struct Stated {
  double value;  // holds any field of moer_routing exactly
  std::string where;
};

// The keys that were given, each within its own limits. The names point into the table.
using StatedRouting = std::map<std::string_view, Stated>;

std::vector<std::string_view> routing_keys();

// Sets the routing key `entry.key`, which must be known. `null` takes it back.
void state(StatedRouting& stated, const YamlNode& entry, const std::string& where);

// Every field, but for those at 0 that have no fixed default.
StatedRouting state_all(const moer_routing& routing, const std::string& where);

// Fills in the defaults and checks the keys against each other. `where` stands for missing keys.
moer_routing complete(const StatedRouting& stated, const std::string& where);

// An object with every key, which reads back to the same bits.
Json routing_json(const moer_routing& routing);

}  // namespace moe_router::config
