#pragma once

#include <span>
#include <string>
#include <string_view>

#include "config/yaml.hpp"

namespace moe_router::config {

// Refuses a key that is not among `known`, with the likeliest cause and its cure.
[[noreturn]] void refuse_unknown_key(const YamlNode& entry, std::span<const std::string_view> known,
                                     const std::string& where);

}  // namespace moe_router::config
