#include "text/json.hpp"

#include <fmt/format.h>

#include "moe_router/kit/float_mode.hpp"
#include "text/text.hpp"
#include "unicode.hpp"

namespace moe_router {

std::string json_text(const Json& json) {
  const kit::StandardFloatMode mode;  // or a subnormal could be written as 0
  // An indent of 0 gives a space after each colon, and a line end after each comma and bracket.
  const std::string lines = json.dump(0, ' ', false, Json::error_handler_t::replace);
  std::string text;
  for (std::string_view rest = lines; !rest.empty();) {
    const auto [code, bytes] = first_character(rest);
    if (code == '\n') {
      if (text.ends_with(',')) text += ' ';
    } else if (is_invisible(code)) {
      text += fmt::format("\\u{:04x}", uint32_t{code});
    } else {
      text += bytes;
    }
    rest.remove_prefix(bytes.size());
  }
  return text;
}

std::string json_string(std::string_view text) { return json_text(text); }

}  // namespace moe_router
