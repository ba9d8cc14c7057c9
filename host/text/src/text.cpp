#include "text/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <numeric>
#include <vector>

#include "moe_router/kit/error.hpp"
#include "unicode.hpp"

namespace moe_router {
namespace {

constexpr size_t kShownBytes = 100;

[[noreturn]] void refuse(const std::string& origin, std::string_view reason) {
  throw Error(MOER_INVALID_ARGUMENT, fmt::format("{}: {}", printable(origin), reason));
}

// By the BOM, or else by the zero bytes of the first character, which is ASCII. This is YAML's
// rule. yaml-cpp follows it too, but our checks and messages need the decoded lines before it runs.
const char* wide_encoding(std::string_view bytes) {
  using namespace std::string_view_literals;
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\0\0"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == 0) return "UTF-16BE";
  if (!bytes.starts_with("\xFF\xFE") && bytes[1] != 0) return nullptr;
  return bytes.substr(2).starts_with("\0\0"sv) ? "UTF-32LE" : "UTF-16LE";
}

std::string as_utf8(std::string_view bytes, const std::string& origin) {
  const char* encoding = wide_encoding(bytes);
  if (encoding == nullptr) return std::string(bytes);
  std::optional<std::string> utf8 = to_utf8(bytes, encoding);
  if (!utf8 || utf8->find('\0') != std::string::npos) {
    refuse(origin, fmt::format("is not text: it starts like {}, but is cut short or is not that",
                               encoding));
  }
  return *std::move(utf8);
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + size_t{letter != to[i - 1]};
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& origin) {
  constexpr std::string_view kBom = "\xEF\xBB\xBF";
  const std::string utf8 = as_utf8(bytes, origin);
  std::string_view rest = utf8;
  while (rest.starts_with(kBom)) rest.remove_prefix(kBom.size());
  std::string text;
  text.reserve(rest.size());
  for (; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\r\n")) continue;
    const char byte = rest[0] == '\r' ? '\n' : rest[0];
    if (static_cast<unsigned char>(byte) < 0x20 && byte != '\n' && byte != '\t') {
      refuse(fmt::format("{}:{}", origin, std::count(text.begin(), text.end(), '\n') + 1),
             fmt::format("found the control character {}, wanted text", printable({&byte, 1})));
    }
    text += byte;
  }
  return text;
}

void check_size(size_t size, size_t max_bytes, const std::string& origin) {
  if (size > max_bytes) {
    refuse(origin, fmt::format("too large: the size limit is {} KiB", max_bytes / 1024));
  }
}

std::string read_text(const std::filesystem::path& path, size_t max_bytes) {
  const auto cannot_read = [&] {
    refuse(path.string(), "cannot read it: " + std::generic_category().message(errno));
  };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  if (!file) cannot_read();
  std::string bytes;
  std::array<char, 4096> block{};
  while (const size_t size = std::fread(block.data(), 1, block.size(), file.get())) {
    bytes.append(block.data(), size);
    check_size(bytes.size(), max_bytes, path.string());
  }
  if (std::ferror(file.get()) != 0) cannot_read();
  return decode_text(bytes, path.string());
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (code != kNotUtf8 && !is_invisible(code)) {
      shown += bytes;
    } else if (bytes.size() == 1) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(bytes[0]));
    } else {
      shown += fmt::format("\\u{:04x}", uint32_t{code});
    }
    text.remove_prefix(bytes.size());
  }
  return shown;
}

std::string in_quotes(std::string_view text) {
  size_t size = 0;
  while (size < std::min(text.size(), kShownBytes)) {
    size += first_character(text.substr(size)).bytes.size();
  }
  return fmt::format("'{}{}'", printable(text.substr(0, size)), size < text.size() ? "..." : "");
}

std::string_view nearest(std::string_view name, std::span<const std::string_view> known) {
  const std::string wanted = lower_case(name.substr(0, kShownBytes));
  return *std::min_element(known.begin(), known.end(), [&](auto left, auto right) {
    return edit_distance(wanted, left) < edit_distance(wanted, right);
  });
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';  // std::tolower follows the locale
  }
  return lower;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

}  // namespace moe_router
