#include "config/scalars.hpp"

#include <cmath>
#include <limits>

#include "text/text.hpp"

namespace moe_router::config {
namespace {

template <class Number>
std::optional<Number> parse_finite(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const std::optional<Number> value = number_of<Number>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

bool has_leading_zero(std::string_view text) {
  if (text.starts_with('+') || text.starts_with('-')) text.remove_prefix(1);
  return text.size() > 1 && text[0] == '0' && text[1] >= '0' && text[1] <= '9';
}

}  // namespace

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<int32_t> parse_integer(std::string_view text) {
  const std::optional<double> value = parse_finite<double>(text);
  if (!value || has_leading_zero(text) || *value != std::trunc(*value) ||
      std::abs(*value) > std::numeric_limits<int32_t>::max()) {
    return std::nullopt;
  }
  return static_cast<int32_t>(*value);
}

std::optional<float> parse_float(std::string_view text) {
  if (has_leading_zero(text)) return std::nullopt;
  if (const std::optional<float> value = parse_finite<float>(text)) return value;
  // libstdc++ 11 calls a subnormal out of range.
  const double wide = parse_finite<double>(text).value_or(0);
  if (std::abs(wide) > 1 || static_cast<float>(wide) == 0) return std::nullopt;
  return static_cast<float>(wide);
}

std::string_view number_hint(std::string_view text) {
  if (text.find_first_of(",_") != std::string_view::npos) {
    return "; write a decimal point, and no separators";
  }
  return has_leading_zero(text) ? "; drop the leading zero, which can mean octal" : "";
}

}  // namespace moe_router::config
