#include "model/keys.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "moe_router/kit/error.hpp"
#include "text/text.hpp"

namespace moe_router::model {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 64;  // published configs reach about 7

size_t end_of_string(std::string_view text, size_t opening_quote) {
  for (size_t at = opening_quote + 1; at < text.size(); ++at) {
    if (text[at] == '"') return at + 1;
    if (text[at] == '\\') ++at;
  }
  return text.size();
}

std::string_view python_constant(std::string_view rest) {
  for (const std::string_view constant : {"NaN", "Infinity", "-Infinity"}) {
    if (rest.starts_with(constant)) return constant;
  }
  return {};
}

// Quotes Python's constants, and refuses deep nesting before the parser builds any of it.
std::string strict_json(std::string_view text, const std::string& origin) {
  std::string strict;
  strict.reserve(text.size());
  int64_t depth = 0;
  for (size_t at = 0; at < text.size();) {
    const char first = text[at];
    if (const auto constant = python_constant(text.substr(at)); !constant.empty()) {
      strict.append("\"").append(constant).append("\"");
      at += constant.size();
      continue;
    }
    if (first == '}' || first == ']') --depth;
    if ((first == '{' || first == '[') && ++depth > kMaxDepth) {
      throw Error(MOER_INVALID_ARGUMENT,
                  fmt::format("{}: nested more than {} deep", origin, kMaxDepth));
    }
    const size_t end = first == '"' ? end_of_string(text, at) : at + 1;
    strict.append(text.substr(at, end - at));
    at = end;
  }
  return strict;
}

// The library's message, without its exception id and without the input that it echoes.
std::string parser_complaint(std::string_view what) {
  what.remove_prefix(what.find("] ") + 2);
  return printable(what.substr(0, std::min<size_t>(what.find("; last read"), 200)));
}

const json* member(const json* object, std::string_view dotted) {
  while (object != nullptr) {
    const size_t dot = dotted.find('.');
    const auto found = object->find(std::string(dotted.substr(0, dot)));
    object = found == object->end() ? nullptr : &*found;
    if (dot == std::string_view::npos) break;
    dotted.remove_prefix(dot + 1);
  }
  return object;
}

std::string show(const json& value) {
  if (value.is_array()) return fmt::format("a list of {}", value.size());
  if (value.is_object()) return "an object";
  return value.is_string() ? in_quotes(value.get_ref<const std::string&>()) : value.dump();
}

std::optional<double> as_number(const json& value) {
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

std::optional<int64_t> as_count(const json& value) {
  const auto number = as_number(value);
  if (!number || *number != std::floor(*number) || std::abs(*number) > INT32_MAX) return {};
  return static_cast<int64_t>(*number);
}

std::optional<bool> as_flag(const json& value) {
  if (value.is_boolean()) return value.get<bool>();
  const int64_t count = as_count(value).value_or(-1);
  return count == 0 || count == 1 ? std::optional(count == 1) : std::nullopt;
}

std::optional<std::string_view> as_word(const json& value) {
  if (!value.is_string()) return {};
  return value.get_ref<const std::string&>();
}

}  // namespace

std::vector<std::string_view> split_names(std::string_view names) {
  std::vector<std::string_view> split;
  for (size_t at = 0; at < names.size(); at += split.back().size() + 1) {
    split.push_back(names.substr(at, names.find(' ', at) - at));
  }
  return split;
}

Keys Keys::parse(std::string_view text, const std::string& origin) {
  std::shared_ptr<const json> root;
  try {
    root = std::make_shared<const json>(json::parse(strict_json(text, origin)));
  } catch (const json::exception& error) {
    throw Error(MOER_INVALID_ARGUMENT,
                fmt::format("{}: not valid JSON: {}", origin, parser_complaint(error.what())));
  }
  if (!root->is_object()) {
    throw Error(MOER_INVALID_ARGUMENT,
                fmt::format("{}: holds {}, wanted a JSON object", origin, show(*root)));
  }
  return {root, origin, ""};
}

Keys::Keys(std::shared_ptr<const json> object, std::string origin, std::string path)
    : object_(std::move(object)), origin_(std::move(origin)), path_(std::move(path)) {
  constexpr std::string_view kPerLayer = "per_layer_config";
  if (!has(kPerLayer)) return;
  const json& layers = *find(kPerLayer).value;
  if (!layers.is_object()) reject(kPerLayer, "wanted an object");
  auto per_layer = std::make_shared<LayerObjects>();
  for (const auto& [name, overrides] : layers.get_ref<const json::object_t&>()) {
    int64_t layer = 0;
    const auto [end, problem] = std::from_chars(name.data(), name.data() + name.size(), layer);
    if (problem != std::errc() || end != name.data() + name.size() || !overrides.is_object()) {
      reject(kPerLayer, "wanted layer numbers, each with an object; found " + in_quotes(name));
    }
    (*per_layer)[layer] = &overrides;
  }
  per_layer_ = std::move(per_layer);
}

std::optional<Keys> Keys::child(std::string_view key) const {
  const json* value = find(key).value;
  if (value == nullptr || value->is_null()) return {};
  if (!value->is_object()) reject(key, "wanted an object");
  return Keys({object_, value}, origin_, fmt::format("{}{}.", path_, key));
}

Keys Keys::at_layer(int64_t layer) const {
  Keys keys = *this;
  keys.layer_ = layer;
  return keys;
}

Keys::Found Keys::find(std::string_view keys) const {
  const bool overridden = layer_ && per_layer_ && per_layer_->contains(*layer_);
  for (const json* object : {overridden ? per_layer_->at(*layer_) : nullptr, object_.get()}) {
    for (const std::string_view key : split_names(keys)) {
      if (const json* value = member(object, key)) return {key, value};
    }
  }
  return {keys.substr(keys.rfind(' ') + 1), nullptr};
}

bool Keys::has(std::string_view keys) const {
  const json* value = find(keys).value;
  return value != nullptr && !value->is_null();
}

bool Keys::is_list(std::string_view keys) const {
  return has(keys) && find(keys).value->is_array();
}

bool Keys::is_word(std::string_view keys) const {
  return has(keys) && find(keys).value->is_string();
}

std::vector<std::string> Keys::names() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : object_->get_ref<const json::object_t&>()) {
    if (!value.is_null()) names.push_back(name);
  }
  return names;
}

template <class Value, class Convert>
Value Keys::read(const Setting<Value>& setting, std::optional<Value> if_null,
                 std::string_view wanted, Convert convert) const {
  const json* value = find(setting.keys).value;
  std::optional<Value> result = setting.otherwise;
  if (value != nullptr) result = value->is_null() ? if_null : convert(*value);
  if (!result) reject(setting.keys, fmt::format("wanted {}", wanted));
  return *result;
}

template <class Value, class Convert>
std::vector<Value> Keys::read_list(std::string_view keys, std::string_view wanted,
                                   Convert convert) const {
  if (!is_list(keys)) reject(keys, fmt::format("wanted a list of {}", wanted));
  std::vector<Value> list;
  for (const json& item : *find(keys).value) {
    const std::optional<Value> value = convert(item);
    if (!value) reject(keys, fmt::format("with {} in it; wanted {}", show(item), wanted));
    list.push_back(*value);
  }
  return list;
}

int64_t Keys::count(const Count& setting, std::optional<int64_t> if_null) const {
  return read(setting, if_null, "a whole number", [&](const json& value) {
    const bool listed = layer_ && value.is_array() && std::cmp_less(*layer_, value.size());
    return as_count(listed ? value[*layer_] : value);
  });
}

double Keys::number(const Number& setting, std::optional<double> if_null) const {
  return read(setting, if_null, "a finite number", as_number);
}

bool Keys::flag(const Flag& setting) const {
  return read(setting, std::optional(false), "true or false", as_flag);
}

std::string_view Keys::word(const Word& setting) const {
  return read(setting, {}, "a string", as_word);
}

std::vector<int64_t> Keys::counts(std::string_view keys) const {
  return read_list<int64_t>(keys, "whole numbers", [](const json& item) {
    return item.is_boolean() ? std::optional<int64_t>(item.get<bool>()) : as_count(item);
  });
}

std::vector<std::string_view> Keys::words(std::string_view keys) const {
  return read_list<std::string_view>(keys, "strings", as_word);
}

void Keys::reject(std::string_view keys, std::string_view complaint, moer_status status) const {
  const auto [key, value] = find(keys);
  fail(fmt::format("{}{} is {}, {}", path_, key, value != nullptr ? show(*value) : "missing",
                   complaint),
       status);
}

void Keys::fail(std::string_view message, moer_status status) const {
  throw Error(status, fmt::format("{}: {}", origin_, message));
}

}  // namespace moe_router::model
