// What the host makes of a config.json.
#pragma once

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "moe_router/router.hpp"

namespace moe_router {

using nlohmann::json;

inline std::string config_of(std::string_view type, std::string_view keys = "") {
  return fmt::format(R"({{"model_type": "{}"{}{}}})", type, keys.empty() ? "" : ", ", keys);
}

inline json described(const std::string& text, const std::string& layer = "") {
  Config config;
  config.parse_model(text);
  if (!layer.empty()) config.set("layer", layer);
  return json::parse(config.describe());
}

inline json routing_of(const std::string& text, const std::string& layer = "") {
  return described(text, layer)["config"]["routing"];
}

inline void check_refused(const std::string& text, std::string_view words,
                          const std::string& layer = "") {
  std::string message = "(accepted)";
  try {
    described(text, layer);
  } catch (const Error& error) {
    message = error.what();
  }
  INFO(text.substr(0, 200), " gave: ", message);
  CHECK(message.starts_with("config.json"));
  CHECK(message.find(words) != std::string::npos);
  CHECK(message.find('\x1b') == std::string::npos);
}

}  // namespace moe_router
