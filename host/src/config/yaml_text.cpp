#include "config/yaml_text.hpp"

#include <fmt/format.h>

#include <charconv>
#include <utility>

#include "text/text.hpp"

namespace moe_router::config {
namespace {

// yaml-cpp reads a tab-indented key as one of the outer map, or blames another line.
void refuse_tab_indents(std::string_view text, const Origin& origin) {
  int line = 1;
  bool in_indent = true;
  bool has_tab = false;
  for (const char byte : text) {
    if (byte == '\n') {
      ++line;
      in_indent = true;
      has_tab = false;
    } else if (byte == '\t') {
      has_tab = true;
    } else if (byte != ' ' && std::exchange(in_indent, false) && has_tab && byte != '#') {
      refuse(origin.at(line), "the line is indented with a tab; YAML wants spaces");
    }
  }
}

uint32_t escaped_unit(std::string_view text) {
  uint32_t unit = 0;
  if (text.size() >= 6 && text.starts_with("\\u"))
    std::from_chars(&text[2], &text[5] + 1, unit, 16);
  return unit;
}

// JSON is YAML, but for tabs as indentation and characters escaped as surrogate pairs.
std::string json_as_yaml(std::string_view json) {
  std::string yaml;
  for (bool in_indent = true; !json.empty();) {
    const uint32_t high = escaped_unit(json);
    const uint32_t low = high >> 10 == 0xD800 >> 10 ? escaped_unit(json.substr(6)) : 0;
    size_t taken = json.starts_with("\\\\") ? 2 : 1;
    if (low >> 10 == 0xDC00 >> 10) {
      yaml += fmt::format("\\U{:08x}", 0x10000 + ((high & 0x3FF) << 10 | (low & 0x3FF)));
      taken = 12;
    } else {
      yaml += in_indent && json[0] == '\t' ? " " : json.substr(0, taken);
    }
    in_indent = json[0] == '\n' || (in_indent && (json[0] == ' ' || json[0] == '\t'));
    json.remove_prefix(taken);
  }
  return yaml;
}

std::string_view line_of(std::string_view text, int line) {
  for (; line > 1; --line) {
    const size_t end = text.find('\n');
    if (end == std::string_view::npos) return {};
    text.remove_prefix(end + 1);
  }
  return trimmed(text.substr(0, text.find('\n')));
}

}  // namespace

std::string prepare_yaml(std::string_view text, const Origin& origin) {
  std::string yaml = trimmed(text).starts_with('{') ? json_as_yaml(text) : std::string(text);
  refuse_tab_indents(yaml, origin);
  return yaml;
}

void refuse_syntax(std::string_view text, const Origin& origin, int line, std::string_view cause) {
  // The parser stumbles on the line after a key that it did not see.
  for (const int suspect : {std::max(line - 1, 1), line}) {
    const std::string_view content = line_of(text, suspect);
    if (content.starts_with("```")) {
      refuse(origin.at(suspect), "a Markdown fence (```) is not YAML; delete the line");
    }
    if (content.substr(0, content.find('#')).find("\u00A0") != std::string_view::npos) {
      refuse(origin.at(suspect),
             in_quotes(content) + " holds a no-break space, wanted a plain one");
    }
  }
  const std::string_view content = line_of(text, line);
  refuse(origin.at(line), fmt::format("not valid YAML at {}: {}",
                                      content.empty() ? "the end" : in_quotes(content), cause));
}

}  // namespace moe_router::config
