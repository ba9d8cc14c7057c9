// Typed reading of a config.json, with errors that name the file and the key.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "moe_router/types.h"
#include "text/text.hpp"

namespace moe_router::model {

// The first of `keys`, which have spaces between them, that a config gives a value decides. A dot
// in a key steps into an object, and ".0" takes the first item of what may be a list.
template <class Value>
struct Setting {
  std::string_view keys{};
  std::optional<Value> otherwise{};  // the config class's default; none makes the key required
};
using Count = Setting<int64_t>;
using Number = Setting<double>;
using Flag = Setting<bool>;
using Word = Setting<std::string_view>;

// One JSON object of a config. Copies share the parsed file, and the record of what was read.
class Keys {
 public:
  // Accepts the NaN and Infinity that Python writes, though not as the value of a setting.
  static Keys parse(std::string_view text, const std::string& origin);

  [[nodiscard]] std::optional<Keys> child(std::string_view key) const;
  // The same object as one layer sees it: its own overrides apply, and so do lists of counts.
  [[nodiscard]] Keys at_layer(int64_t layer) const;

  // Whether the deciding key is there and not null.
  [[nodiscard]] bool has(std::string_view keys) const;
  [[nodiscard]] bool is_list(std::string_view keys) const;
  [[nodiscard]] bool is_object(std::string_view keys) const;
  [[nodiscard]] bool is_word(std::string_view keys) const;
  // Whether it is false, 0, or an empty string, list or object.
  [[nodiscard]] bool is_off(std::string_view keys) const;
  [[nodiscard]] std::optional<double> if_number(std::string_view keys) const;
  // 0 for anything but a list.
  [[nodiscard]] int64_t length(std::string_view keys) const;
  [[nodiscard]] std::vector<std::string> names() const;
  // The keys with a plain value or a list, where `other` has another or none.
  [[nodiscard]] std::vector<std::string> names_unlike(const Keys& other) const;
  // Such as "text_config.", or "" at the top.
  [[nodiscard]] const std::string& path() const { return path_; }

  // The same object, with a record of its own in which nothing has been read.
  [[nodiscard]] Keys unrecorded() const;
  // The keys with a value that nothing has asked for, also inside the objects that dots stepped
  // into.
  [[nodiscard]] std::vector<std::string> unread() const;
  // A note for each key that lost to an earlier name for its setting, with another value.
  [[nodiscard]] const std::set<std::string>& disagreements() const {
    return record_->disagreements;
  }

  // Python's configs say "none of this" with null, so null is not the class's default.
  [[nodiscard]] int64_t count(const Count& setting, std::optional<int64_t> if_null = {}) const;
  [[nodiscard]] double number(const Number& setting, std::optional<double> if_null = {}) const;
  [[nodiscard]] bool flag(const Flag& setting) const;
  [[nodiscard]] std::string_view word(const Word& setting) const;
  [[nodiscard]] std::vector<int64_t> counts(std::string_view keys) const;
  [[nodiscard]] std::vector<std::string_view> words(std::string_view keys) const;

  // Throws "origin: key is <its value>, <complaint>".
  [[noreturn]] void reject(std::string_view keys, std::string_view complaint,
                           moer_status status = MOER_INVALID_ARGUMENT) const;
  // Throws "origin: <message>".
  [[noreturn]] void fail(std::string_view message,
                         moer_status status = MOER_INVALID_ARGUMENT) const;

 private:
  struct Found {
    std::string_view key;
    const nlohmann::json* value;  // nullptr if no key is there
  };
  struct Record {
    std::set<std::string, std::less<>> asked;
    std::set<std::string> disagreements;
  };
  using LayerObjects = std::map<int64_t, const nlohmann::json*>;

  Keys(std::shared_ptr<const nlohmann::json> object, std::string origin, std::string path);
  [[nodiscard]] Found find(std::string_view keys) const;
  [[nodiscard]] Found find_in(const nlohmann::json* object, std::string_view keys) const;
  [[nodiscard]] const nlohmann::json& for_layer(const nlohmann::json& value) const;
  [[nodiscard]] LayerObjects layer_objects() const;
  template <class Value, class Convert>
  Value read(const Setting<Value>& setting, std::optional<Value> if_null, std::string_view wanted,
             Convert convert) const;
  template <class Value, class Convert>
  std::vector<Value> read_list(std::string_view keys, std::string_view wanted,
                               Convert convert) const;

  std::shared_ptr<const nlohmann::json> object_;
  std::shared_ptr<const LayerObjects> per_layer_;
  std::shared_ptr<Record> record_ = std::make_shared<Record>();
  std::string origin_;
  std::string path_;
  std::optional<int64_t> layer_;
};

}  // namespace moe_router::model
