// What yaml-cpp would misread or explain badly, caught in the text.
#pragma once

#include "config/yaml.hpp"

namespace moe_router::config {

// The text to parse, with the same lines.
std::string prepare_yaml(std::string_view text, const Origin& origin);

// Refuses a syntax error by quoting its line, or by a likelier cause than the parser's.
[[noreturn]] void refuse_syntax(std::string_view text, const Origin& origin, int line,
                                std::string_view cause);

}  // namespace moe_router::config
