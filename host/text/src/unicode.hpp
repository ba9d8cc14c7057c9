// Characters and encodings, through iconv.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace moe_router {

constexpr char32_t kNotUtf8 = 0xFFFFFFFF;

struct Character {
  char32_t code;  // kNotUtf8 for a stray byte
  std::string_view bytes;
};

// `utf8` must not be empty.
Character first_character(std::string_view utf8);

// Controls, and characters that hide, pass for a space or reorder the text around them.
bool is_invisible(char32_t code);

// Nothing if `bytes` is not text in `encoding`, which is one of iconv's names.
std::optional<std::string> to_utf8(std::string_view bytes, const char* encoding);

}  // namespace moe_router
