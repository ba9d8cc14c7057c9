#include "checkpoint/model_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/safetensors.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kSingleFile = ".safetensors";
constexpr const char* kIndex = ".safetensors.index.json";
// About a million and a half tensors; the largest models have half a million.
constexpr size_t kMaxIndexBytes = size_t{192} << 20;
constexpr int kMaxIndexDepth = 16;

using Parts = std::vector<std::string>;

bool holds_any(std::string_view name, const Parts& parts) {
  return std::ranges::any_of(
      parts, [&](const std::string& part) { return name.find(part) != std::string_view::npos; });
}

// Only the name is checked: a hub's cache links each file to a blob in another folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

struct Index {
  TensorFiles wanted;
  std::set<std::string> shards;
};

// Keeps only the wanted entries of "weight_map", since a whole index is large.
class IndexReader final : public json::json_sax_t {
 public:
  IndexReader(fs::path folder, fs::path index, const Parts& parts)
      : folder_(std::move(folder)), index_(std::move(index)), parts_(parts) {}

  Index read() && {
    json::sax_parse(read_text(index_, kMaxIndexBytes), this);
    if (!saw_map_) refuse_file(index_, "has no weight_map");
    return std::move(found_);
  }

  bool key(std::string& name) override {
    key_ = name;
    return true;
  }
  bool start_object(size_t /*size*/) override {
    if (depth_ == 1 && key_ == "weight_map") {
      in_map_ = saw_map_ = true;
      ++depth_;
      return true;
    }
    return start_array(0);
  }
  bool start_array(size_t /*size*/) override {
    if (++depth_ > kMaxIndexDepth) {
      refuse_file(index_, fmt::format("nested more than {} deep", kMaxIndexDepth));
    }
    return other_value();
  }
  bool end_object() override {
    in_map_ = false;
    return end_array();
  }
  bool end_array() override {
    --depth_;
    return true;
  }
  bool string(std::string& file) override {
    if (!in_map_) return true;
    found_.shards.insert(file);
    if (!holds_any(key_, parts_)) return true;
    if (!stays_inside(file)) {
      refuse_file(index_, fmt::format("puts {} in {}, wanted the name of a file in its own folder",
                                      in_quotes(key_), in_quotes(file)));
    }
    found_.wanted[key_] = folder_ / file;
    return true;
  }
  bool null() override { return other_value(); }
  bool boolean(bool) override { return other_value(); }
  bool number_integer(int64_t) override { return other_value(); }
  bool number_unsigned(uint64_t) override { return other_value(); }
  bool number_float(double, const std::string&) override { return other_value(); }
  bool binary(json::binary_t&) override { return other_value(); }
  bool parse_error(size_t position, const std::string&, const json::exception&) override {
    refuse_file(index_, fmt::format("not valid JSON at byte {}", position));
  }

 private:
  [[nodiscard]] bool other_value() const {
    if (in_map_) refuse_file(index_, "gives no file name for " + in_quotes(key_));
    return true;
  }

  fs::path folder_;
  fs::path index_;
  const Parts& parts_;
  std::string key_;
  int depth_ = 0;
  bool in_map_ = false;
  bool saw_map_ = false;
  Index found_;
};

// A broken link counts, so that the error names it.
bool is_there(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

}  // namespace

ModelFolder::ModelFolder(fs::path folder, const std::string& named)
    : folder_(std::move(folder)), named_(named) {
  if (named.empty()) {
    look_for("model");
    // Mistral's own files. A folder may hold the same weights in both forms.
    if (!has_weights()) look_for("consolidated");
  } else if (stays_inside(named) && named.ends_with(kIndex)) {
    index_ = folder_ / named;
  } else if (stays_inside(named) && named.ends_with(kSingleFile)) {
    unindexed_ = {folder_ / named};
  }
}

void ModelFolder::look_for(const std::string& stem) {
  // As in transformers, a single file wins over an index that an earlier save left behind.
  if (const fs::path single = folder_ / (stem + kSingleFile); is_there(single)) {
    unindexed_ = {single};
  } else if (const fs::path index = folder_ / (stem + kIndex); is_there(index)) {
    index_ = index;
  } else {
    std::error_code unreadable;
    for (const auto& entry : fs::directory_iterator(folder_, unreadable)) {
      const std::string name = entry.path().filename();
      if (name.starts_with(stem) && name.ends_with(kSingleFile)) unindexed_.insert(entry.path());
    }
  }
}

bool ModelFolder::has_weights() const {
  return is_there(index_) || std::ranges::any_of(unindexed_, is_there);
}

std::set<fs::path> ModelFolder::files() const {
  if (!is_there(index_)) return unindexed_;
  std::set<fs::path> files{index_};
  for (const std::string& shard : IndexReader(folder_, index_, {}).read().shards) {
    files.insert(folder_ / shard);
  }
  return files;
}

TensorFiles ModelFolder::find_tensors(const Parts& parts) const {
  if (!has_weights() && !named_.empty()) {
    refuse_file(folder_, fmt::format("the config's transformers_weights is {}, wanted a *{} or *{} "
                                     "file that is in this folder",
                                     in_quotes(named_), kSingleFile, kIndex));
  }
  if (!has_weights()) {
    refuse_file(folder_, fmt::format("holds neither model{} nor model{}, nor Mistral's "
                                     "consolidated ones; weights in other formats are not read",
                                     kSingleFile, kIndex));
  }
  if (!index_.empty()) return IndexReader(folder_, index_, parts).read().wanted;
  TensorFiles found;
  for (const fs::path& path : unindexed_) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries()) {
      if (!holds_any(name, parts) || found.emplace(name, path).second) continue;
      refuse_file(path, fmt::format("holds {}, as {} does, and no index says which counts",
                                    in_quotes(name), in_quotes(found[name].filename().string())));
    }
  }
  return found;
}

}  // namespace moe_router::checkpoint
