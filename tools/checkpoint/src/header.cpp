#include "checkpoint/header.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "moe_router/kit/dtypes.hpp"
#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

using nlohmann::json;

// Reads events, not a tree, so that memory follows the tensors and repeated names show.
class HeaderReader final : public json::json_sax_t {
 public:
  explicit HeaderReader(const std::string& origin) : origin_(origin) {}

  Header take_header() { return std::move(header_); }

  bool start_object(size_t /*size*/) override { return open(json::object()); }
  bool start_array(size_t /*size*/) override { return open(json::array()); }
  bool string(std::string& text) override { return take(text); }
  bool number_unsigned(uint64_t number) override { return take(number); }
  bool number_integer(int64_t number) override { return take(number); }
  bool number_float(double number, const std::string& /*text*/) override { return take(number); }
  bool boolean(bool value) override { return take(value); }
  bool null() override { return take(nullptr); }
  bool binary(json::binary_t& value) override { return take(value); }

  bool key(std::string& key) override {
    if (depth_ > kEntry) return true;
    skipping_ = false;
    if (depth_ == kHeader) {
      name_ = key;
      field_.clear();
      if (header_.entries.contains(key)) fail("is listed twice");
      return true;
    }
    field_ = key;
    if (!in_metadata()) {
      skipping_ = key != "dtype" && key != "shape" && key != "data_offsets";
      if (!skipping_ && !fields_.insert(key).second) fail(fmt::format("has {} twice", key));
    }
    return true;
  }
  bool end_object() override {
    if (depth_-- == kEntry && !in_metadata()) finish_entry();
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const json::exception& /*failure*/) override {
    refuse_at(origin_, fmt::format("the header is not valid JSON at its byte {}", position));
  }

 private:
  enum Depth { kOutside, kHeader, kEntry, kList };

  [[nodiscard]] bool in_metadata() const { return name_ == "__metadata__"; }

  [[noreturn]] void fail(std::string_view reason) const {
    refuse_at(origin_, fmt::format("tensor {} {}", in_quotes(name_), reason));
  }

  bool open(const json& empty) {
    take(empty);
    ++depth_;
    return true;
  }

  bool take(const json& value) {
    const bool is_text = in_metadata() || field_ == "dtype";
    const bool opens_object = depth_ < kEntry && value.is_object();
    const bool opens_list = depth_ == kEntry && !is_text && value.is_array();
    if (skipping_ || (depth_ == kHeader && in_metadata() && value.is_null())) return true;
    if (depth_ == kEntry && is_text && value.is_string()) {
      value.get_to(in_metadata() ? header_.metadata[field_] : entry_.dtype);
    } else if (depth_ == kList && value.is_number_unsigned() && value.get<int64_t>() >= 0) {
      Shape& numbers = field_ == "shape" ? entry_.shape : offsets_;
      if (numbers.size() == kMaxRank) {
        fail(fmt::format("has too many numbers in {}: the limit is {}", field_, kMaxRank));
      }
      numbers.push_back(value);
    } else if (!opens_object && !opens_list) {
      unexpected(json_value_text(value));
    }
    return true;
  }

  [[noreturn]] void unexpected(std::string_view found) const {
    if (depth_ == kOutside) {
      refuse_at(origin_, fmt::format("the header is {}, wanted a JSON object", found));
    }
    if (in_metadata()) {
      refuse_at(origin_, fmt::format("__metadata__ holds {}, wanted named strings", found));
    }
    if (field_.empty()) fail(fmt::format("is {}, wanted dtype, shape and data_offsets", found));
    fail(fmt::format("has {} in {}, wanted {}", found, field_,
                     field_ == "dtype" ? "a type's name" : "a list of sizes"));
  }

  void finish_entry() {
    if (fields_.size() != 3) fail("lacks one of dtype, shape and data_offsets");
    if (offsets_.size() != 2 || offsets_[0] > offsets_[1]) {
      fail(fmt::format("has data_offsets {}, wanted [begin, end]", offsets_));
    }
    entry_.begin = offsets_[0];
    entry_.end = offsets_[1];
    const std::optional<moer_dtype> dtype = dtype_named(entry_.dtype);
    const uint64_t size = entry_.end - entry_.begin;
    if (dtype && byte_size(kit::size_of(*dtype), entry_.shape) != size) {
      fail(fmt::format("has {} bytes, which is not the size of {} {}", size, entry_.dtype,
                       entry_.shape));
    }
    header_.entries.emplace(name_, std::exchange(entry_, {}));
    fields_.clear();
    offsets_.clear();
  }

  const std::string& origin_;
  Header header_;
  int depth_ = kOutside;
  std::string name_;
  std::string field_;
  bool skipping_ = false;  // in a field that we don't know, as the format's own reader allows
  std::set<std::string> fields_;
  TensorEntry entry_;
  Shape offsets_;
};

void check_layout(const TensorEntries& entries, uint64_t data_size, const std::string& origin) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> spans;
  spans.reserve(entries.size());
  for (const auto& [name, entry] : entries) spans.emplace_back(entry.begin, entry.end, name);
  std::sort(spans.begin(), spans.end());
  uint64_t filled = 0;
  for (const auto& [begin, end, name] : spans) {
    if (end > data_size) {
      refuse_at(origin, fmt::format("the file is truncated: tensor {} ends at byte {} of {}",
                                    in_quotes(name), end, data_size));
    }
    if (begin != filled) {
      refuse_at(origin, fmt::format("tensor {} begins at byte {}, wanted {}: tensors may not "
                                    "overlap or leave gaps",
                                    in_quotes(name), begin, filled));
    }
    filled = end;
  }
  if (filled != data_size) {
    refuse_at(origin, fmt::format("{} bytes follow the last tensor", data_size - filled));
  }
}

}  // namespace

Header parse_header(std::string_view json, uint64_t data_size, const std::string& origin) {
  HeaderReader reader(origin);
  json::sax_parse(json.begin(), json.end(), &reader);
  Header header = reader.take_header();
  check_layout(header.entries, data_size, origin);
  return header;
}

}  // namespace moe_router::checkpoint
