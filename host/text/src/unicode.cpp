#include "unicode.hpp"

#include <iconv.h>

#include <cerrno>
#include <cstdint>
#include <new>
#include <span>

#include "moe_router/kit/error.hpp"

namespace moe_router {
namespace {

struct Converted {
  size_t read;
  size_t written;
};

// Converts until `from` ends or is invalid, or `to` is full.
Converted convert(std::string_view from, const char* from_encoding, std::span<char> to,
                  const char* to_encoding) {
  iconv_t converter = iconv_open(to_encoding, from_encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    if (errno == ENOMEM) throw std::bad_alloc();
    throw Error(MOER_UNAVAILABLE, std::string("this system's iconv can't read ") + from_encoding);
  }
  char* input = const_cast<char*>(from.data());  // iconv only reads it
  char* output = to.data();
  size_t unread = from.size();
  size_t unwritten = to.size();
  iconv(converter, &input, &unread, &output, &unwritten);
  iconv_close(converter);
  return {from.size() - unread, to.size() - unwritten};
}

}  // namespace

Character first_character(std::string_view utf8) {
  char32_t code = static_cast<unsigned char>(utf8.front());
  if (code < 0x80) return {code, utf8.substr(0, 1)};
  static_assert(sizeof(wchar_t) == sizeof(code));
  const size_t size =
      convert(utf8.substr(0, 4), "UTF-8", {reinterpret_cast<char*>(&code), sizeof(code)}, "WCHAR_T")
          .read;
  if (size == 0 || code > 0x10FFFF) return {kNotUtf8, utf8.substr(0, 1)};
  return {code, utf8.substr(0, size)};
}

bool is_invisible(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code <= 0xA0) || code == 0xAD || code == 0x061C ||
         (code >= 0x2000 && code <= 0x200F) || (code >= 0x2028 && code <= 0x202F) ||
         (code >= 0x205F && code <= 0x206F) || code == 0x3000 || code == 0xFEFF;
}

std::optional<std::string> to_utf8(std::string_view bytes, const char* encoding) {
  std::string utf8(bytes.size() / 2 * 3, '\0');  // two bytes of UTF-16 can take three
  const auto [read, written] = convert(bytes, encoding, utf8, "UTF-8");
  if (read != bytes.size()) return std::nullopt;
  utf8.resize(written);
  return utf8;
}

}  // namespace moe_router
