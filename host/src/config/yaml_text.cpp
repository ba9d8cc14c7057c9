#include "config/yaml_text.hpp"

#include <fmt/format.h>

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

// Between braces, indentation means nothing, and editors indent JSON with tabs.
std::string with_spaces_for_indents(std::string_view text) {
  std::string spaced(text);
  bool in_indent = true;
  for (char& byte : spaced) {
    if (in_indent && byte == '\t') byte = ' ';
    in_indent = byte == '\n' || (in_indent && byte == ' ');
  }
  return spaced;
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
  if (trimmed(text).starts_with('{')) return with_spaces_for_indents(text);
  refuse_tab_indents(text, origin);
  return std::string(text);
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
