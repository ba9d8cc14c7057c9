// Text from files and for messages. The host, the checkpoint reader and the command share it.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace moe_router {

// Quantized models list their layers in config.json, which takes some to a few hundred KiB.
constexpr size_t kMaxModelConfigBytes = size_t{16} << 20;

// Throws an Error that reads "where: reason", and is printable.
[[noreturn]] void refuse_at(const std::string& where, std::string_view reason);

// Throws an Error that names `origin` if `size` is past `max_bytes`.
void check_size(size_t size, size_t max_bytes, const std::string& origin);

// A broken link counts, so that whoever opens it reports it.
bool is_there(const std::filesystem::path& path);

// It never reads more than one block past `max_bytes`.
std::string read_bytes(const std::filesystem::path& path, size_t max_bytes);

// Safe for a terminal: control and invisible characters, and bytes that are not UTF-8, are escaped.
std::string printable(std::string_view text);

// printable in quotes, cut to a length that suits a message.
std::string in_quotes(std::string_view text);

// The known name that takes the fewest edits to reach. `known` must not be empty.
std::string_view nearest(std::string_view name, std::span<const std::string_view> known);

std::string lower_case(std::string_view text);

// Without spaces, tabs and line ends at either end.
std::string_view trimmed(std::string_view text);

// Empty text has no parts.
std::vector<std::string_view> split(std::string_view text, char separator = ' ');

// Nothing unless all of the text is the number, in decimal.
template <class Number>
std::optional<Number> number_of(std::string_view text) {
  Number value{};
  const auto [stop, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
  return failure == std::errc() && stop == text.data() + text.size() ? std::optional(value)
                                                                     : std::nullopt;
}

template <class Parts>
bool holds_any(std::string_view text, const Parts& parts) {
  return std::ranges::any_of(parts, [&](auto& part) { return text.find(part) != text.npos; });
}

// The names in one column of a table.
template <class Table, class Column>
std::vector<std::string_view> names_in(const Table& table, Column column) {
  std::vector<std::string_view> names(table.size());
  std::ranges::transform(table, names.begin(), column);
  return names;
}

template <class Items>
std::string joined(const Items& items, std::string_view separator = ", ") {
  return fmt::format("{}", fmt::join(items, separator));
}

}  // namespace moe_router
