// JSON is nearly YAML, but yaml-cpp can't read its surrogate pairs. So nlohmann reads it.
#pragma once

#include <yaml-cpp/eventhandler.h>

#include <string>

namespace moe_router::config {

// Gives `handler` the events that a YAML parser would. False, with no event, if it is not JSON.
bool send_json_events(const std::string& text, YAML::EventHandler& handler);

}  // namespace moe_router::config
