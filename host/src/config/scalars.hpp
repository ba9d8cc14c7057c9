// Numbers and booleans as people write them. Neither the locale nor quotes matter.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace moe_router::config {

// true, yes and on, or false, no and off, in any case.
std::optional<bool> parse_boolean(std::string_view text);

// Decimal; 8.0 counts as 8. A leading zero is refused, since YAML 1.1 and 1.2 disagree on 010.
std::optional<int32_t> parse_integer(std::string_view text);

// The nearest f32, unless that turns a number into 0 or infinity.
std::optional<float> parse_float(std::string_view text);

// How to mend a number that did not parse, starting with "; ", or nothing.
std::string_view number_hint(std::string_view text);

}  // namespace moe_router::config
