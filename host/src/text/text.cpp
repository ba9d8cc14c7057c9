#include "text/text.hpp"

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <numeric>

#include "moe_router/kit/error.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "text/json.hpp"

namespace moe_router {
namespace {

constexpr size_t kShownBytes = 100;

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

std::string dump(const Json& json, bool ascii) {
  const kit::StandardFloatMode mode;  // or a subnormal could be written as 0
  return json.dump(-1, ' ', ascii, Json::error_handler_t::replace);
}

}  // namespace

std::string json_text(const Json& json) { return dump(json, true); }
std::string json_for_yaml(const Json& json) { return dump(json, false); }

std::string json_value_text(const nlohmann::json& value) {
  if (value.is_array()) return value.empty() ? "a list" : fmt::format("a list of {}", value.size());
  if (value.is_object()) return "an object";
  return value.is_string() ? in_quotes(value.get_ref<const std::string&>()) : value.dump();
}

std::string json_complaint(const Json::exception& failure) {
  const std::string_view what = failure.what();
  return fmt::format("not valid JSON in UTF-8: {}",
                     what.substr(what.find("] ") + 2, 3 * kShownBytes));
}

void refuse_at(const std::string& where, std::string_view reason) {
  throw Error(MOER_INVALID_ARGUMENT, printable(fmt::format("{}: {}", where, reason)));
}

bool is_there(const std::filesystem::path& path) {
  std::error_code absent;
  return exists(symlink_status(path, absent));
}

void check_size(size_t size, size_t max_bytes, const std::string& origin) {
  if (size > max_bytes) {
    refuse_at(origin, fmt::format("too large: the size limit is {} KiB", max_bytes / 1024));
  }
}

std::string read_bytes(const std::filesystem::path& path, size_t max_bytes) {
  const auto cannot_read = [&] {
    refuse_at(path.string(), "cannot read it: " + std::generic_category().message(errno));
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
  return bytes;
}

std::string printable(std::string_view text) {
  // fmt escapes the strings of a range, as ["..."].
  const std::string escaped = fmt::format("{}", std::array{text});
  std::string shown;
  for (size_t at = 2; at < escaped.size() - 2; ++at) {
    // Quotes and backslashes stay as they were, since a message may pass here twice.
    if (escaped[at] == '\\' && (escaped[at + 1] == '\\' || escaped[at + 1] == '"')) ++at;
    shown += escaped[at];
  }
  return shown;
}

std::string in_quotes(std::string_view text) {
  return fmt::format("'{}{}'", printable(text.substr(0, kShownBytes)),
                     text.size() > kShownBytes ? "..." : "");
}

std::string_view nearest(std::string_view name, std::span<const std::string_view> known) {
  const std::string wanted = lower_case(name.substr(0, kShownBytes));
  return *std::min_element(known.begin(), known.end(), [&](auto left, auto right) {
    return edit_distance(wanted, left) < edit_distance(wanted, right);
  });
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  return text.empty() ? parts
                      : boost::split(parts, text, boost::is_from_range(separator, separator));
}

std::string lower_case(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::string_view trimmed(std::string_view text) {
  return boost::trim_copy_if(text, boost::is_any_of(" \t\r\n"));
}

}  // namespace moe_router
