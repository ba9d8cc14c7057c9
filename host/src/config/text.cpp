#include "config/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <numeric>
#include <vector>

#include "moe_router/kit/error.hpp"

namespace moe_router {
namespace {

constexpr char32_t kNotUtf8 = 0xFFFFFFFF;
constexpr size_t kShownBytes = 100;

[[noreturn]] void refuse(const std::string& origin, std::string_view reason) {
  throw Error(MOER_INVALID_ARGUMENT, fmt::format("{}: {}", printable(origin), reason));
}

bool is_surrogate(char32_t code) { return code >= 0xD800 && code <= 0xDFFF; }

struct Character {
  char32_t code;
  std::string_view bytes;
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, text.substr(0, 1)};
  const Character stray{kNotUtf8, text.substr(0, 1)};
  const auto size = static_cast<size_t>(std::countl_one(lead));
  if (size < 2 || size > 4 || size > text.size()) return stray;
  char32_t code = lead & (0x7FU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if ((byte & 0xC0) != 0x80) return stray;
    code = code << 6 | (byte & 0x3F);
  }
  constexpr std::array<char32_t, 5> kLeastOfSize{0, 0, 0x80, 0x800, 0x10000};
  if (code < kLeastOfSize[size] || code > 0x10FFFF || is_surrogate(code)) return stray;
  return {code, text.substr(0, size)};
}

void append_utf8(std::string& text, char32_t code) {
  const int rest = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  constexpr std::array<char32_t, 4> kLead{0, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLead[rest] | code >> (6 * rest));
  for (int i = rest - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3F));
}

// Controls, and characters that hide, pass for a space or reorder the text around them.
bool is_invisible(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0xA0) || code == 0xAD || code == 0x061C ||
         (code >= 0x2000 && code <= 0x200F) || (code >= 0x2028 && code <= 0x202F) ||
         (code >= 0x205F && code <= 0x206F) || code == 0x3000 || code == 0xFEFF;
}

std::string from_utf16(std::string_view bytes, bool big_endian, const std::string& origin) {
  const auto unit = [&](size_t at) -> char32_t {
    if (at + 2 > bytes.size()) refuse(origin, "looks like UTF-16, but ends inside a character");
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 10 == 0xD800 >> 10 && unit(at + 2) >> 10 == 0xDC00 >> 10) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    if (is_surrogate(code) || code == 0) refuse(origin, "is not text in UTF-8 or UTF-16");
    append_utf8(text, code);
  }
  return text;
}

// Without a BOM, UTF-16 shows in the zero byte of its first character, which is ASCII.
std::string to_utf8(std::string_view bytes, const std::string& origin) {
  if (bytes.size() < 2) return std::string(bytes);
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == 0) return from_utf16(bytes, true, origin);
  if (bytes.starts_with("\xFF\xFE") || bytes[1] == 0) return from_utf16(bytes, false, origin);
  return std::string(bytes);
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
  const std::string utf8 = to_utf8(bytes, origin);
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

std::string json_string(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (code == kNotUtf8 || is_invisible(code)) {
      json += fmt::format("\\u{:04x}", code == kNotUtf8 ? 0xFFFDU : uint32_t{code});
    } else {
      if (code == '"' || code == '\\') json += '\\';
      json += bytes;
    }
    text.remove_prefix(bytes.size());
  }
  return json + '"';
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
