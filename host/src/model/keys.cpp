#include "model/keys.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "moe_router/kit/error.hpp"
#include "text/json.hpp"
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
      refuse_at(origin, fmt::format("nested more than {} deep", kMaxDepth));
    }
    const size_t end = first == '"' ? end_of_string(text, at) : at + 1;
    strict.append(text.substr(at, end - at));
    at = end;
  }
  return strict;
}

const json* member(const json* object, std::string_view dotted) {
  while (object != nullptr) {
    const size_t dot = dotted.find('.');
    const std::string_view step = dotted.substr(0, dot);
    if (step != "0") {
      const auto found = object->find(std::string(step));
      object = found == object->end() ? nullptr : &*found;
    } else if (object->is_array() && !object->empty()) {
      object = &object->front();
    }
    if (dot == std::string_view::npos) break;
    dotted.remove_prefix(dot + 1);
  }
  return object;
}

std::string_view without_item(std::string_view key) {
  return key.ends_with(".0") ? key.substr(0, key.size() - 2) : key;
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

Keys Keys::parse(std::string_view text, const std::string& origin) {
  std::shared_ptr<const json> root;
  try {
    root = std::make_shared<const json>(json::parse(strict_json(text, origin)));
  } catch (const json::exception& error) {
    refuse_at(origin, json_complaint(error));
  }
  if (!root->is_object())
    refuse_at(origin, "holds " + json_value_text(*root) + ", wanted a JSON object");
  return {root, origin, ""};
}

Keys::Keys(std::shared_ptr<const json> object, std::string origin, std::string path)
    : object_(std::move(object)), origin_(std::move(origin)), path_(std::move(path)) {
  per_layer_ = std::make_shared<const LayerObjects>(layer_objects());
}

// transformers' `per_layer_config`, or the lists of NVIDIA's Puzzle models, which go on into the
// draft layers.
Keys::LayerObjects Keys::layer_objects() const {
  LayerObjects objects;
  for (const std::string_view key : {"block_configs", "mtp_block_configs"}) {
    if (!is_list(key)) break;
    for (const json& overrides : *find(key).value) objects.emplace(objects.size(), &overrides);
  }
  constexpr std::string_view kPerLayer = "per_layer_config";
  if (!has(kPerLayer)) return objects;
  const json& layers = *find(kPerLayer).value;
  if (!layers.is_object()) reject(kPerLayer, "wanted an object");
  for (const auto& [name, overrides] : layers.get_ref<const json::object_t&>()) {
    const auto layer = number_of<int64_t>(name);
    if (!layer || !overrides.is_object()) {
      reject(kPerLayer, "wanted layer numbers, each with an object; found " + in_quotes(name));
    }
    objects[*layer] = &overrides;
  }
  return objects;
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

const json& Keys::for_layer(const json& value) const {
  const bool listed = layer_ && value.is_array() && std::cmp_less(*layer_, value.size());
  return listed ? value[*layer_] : value;
}

Keys::Found Keys::find_in(const json* object, std::string_view keys) const {
  Found found{without_item(keys.substr(0, keys.find(' '))), nullptr};
  for (const std::string_view path : split(keys)) {
    const json* value = member(object, path);
    if (value == nullptr) continue;
    const std::string_view key = without_item(path);
    if (found.value == nullptr || found.value->is_null()) {
      found = {key, value};
      continue;
    }
    const json& winner = for_layer(*found.value);
    const json& loser = for_layer(*value);
    if (loser.is_null() || loser.is_structured() || winner.is_structured() || loser == winner)
      continue;
    record_->disagreements.insert(
        fmt::format("{} is {}, but {} is {}; the latter is this family's own key, and counts", key,
                    json_value_text(loser), found.key, json_value_text(winner)));
  }
  return found;
}

Keys::Found Keys::find(std::string_view keys) const {
  for (const std::string_view key : split(keys)) record_->asked.emplace(without_item(key));
  if (layer_ && per_layer_->contains(*layer_)) {
    const Found own = find_in(per_layer_->at(*layer_), keys);
    if (own.value != nullptr) return own;
  }
  return find_in(object_.get(), keys);
}

bool Keys::has(std::string_view keys) const {
  const json* value = find(keys).value;
  return value != nullptr && !value->is_null();
}

bool Keys::is_list(std::string_view keys) const {
  return has(keys) && find(keys).value->is_array();
}

bool Keys::is_object(std::string_view keys) const {
  return has(keys) && find(keys).value->is_object();
}

int64_t Keys::length(std::string_view keys) const {
  return is_list(keys) ? static_cast<int64_t>(find(keys).value->size()) : 0;
}

bool Keys::is_word(std::string_view keys) const {
  return has(keys) && find(keys).value->is_string();
}

bool Keys::is_off(std::string_view keys) const {
  if (!has(keys)) return true;
  const json& value = *find(keys).value;
  if (const auto word = as_word(value)) return word->empty();
  return value.empty() || value == false || value == 0;
}

std::optional<double> Keys::if_number(std::string_view keys) const {
  return has(keys) ? as_number(*find(keys).value) : std::nullopt;
}

Keys Keys::unrecorded() const {
  Keys keys = *this;
  keys.record_ = std::make_shared<Record>();
  return keys;
}

std::vector<std::string> Keys::unread() const {
  std::vector<std::string> unread;
  const auto visit = [&](const auto& self, const json& object, const std::string& path) -> void {
    for (const auto& [name, value] : object.get_ref<const json::object_t&>()) {
      const std::string key = path + name;
      const auto inside = record_->asked.lower_bound(key + '.');
      if (value.is_object() && inside != record_->asked.end() && inside->starts_with(key + '.')) {
        self(self, value, key + '.');
      } else if (!value.is_null() && !record_->asked.contains(key)) {
        unread.push_back(key);
      }
    }
  };
  visit(visit, *object_, "");
  return unread;
}

std::vector<std::string> Keys::names() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : object_->get_ref<const json::object_t&>()) {
    if (!value.is_null()) names.push_back(name);
  }
  return names;
}

std::vector<std::string> Keys::names_unlike(const Keys& other) const {
  std::vector<std::string> unlike = names();
  std::erase_if(unlike, [&](const std::string& name) {
    const json& value = object_->at(name);
    return value.is_object() || (other.object_->contains(name) && other.object_->at(name) == value);
  });
  return unlike;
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
    if (!value)
      reject(keys, fmt::format("with {} in it; wanted {}", json_value_text(item), wanted));
    list.push_back(*value);
  }
  return list;
}

int64_t Keys::count(const Count& setting, std::optional<int64_t> if_null) const {
  return read(setting, if_null, "a whole number",
              [&](const json& value) { return as_count(for_layer(value)); });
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
  fail(fmt::format("{}{} is {}, {}", path_, key,
                   value != nullptr ? json_value_text(*value) : "missing", complaint),
       status);
}

void Keys::fail(std::string_view message, moer_status status) const {
  throw Error(status, fmt::format("{}: {}", origin_, message));
}

}  // namespace moe_router::model
