// The files of configs/, which are built into the library so that it finds them wherever it is.
#pragma once

#include <span>
#include <string_view>

namespace moe_router::config {

struct ShippedConfig {
  std::string_view name;  // the file's, without .yaml
  std::string_view yaml;
};

std::span<const ShippedConfig> shipped_configs();

}  // namespace moe_router::config
