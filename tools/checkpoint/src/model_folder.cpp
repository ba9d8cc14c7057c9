#include "checkpoint/model_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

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

// Keeps only the wanted entries of "weight_map", since a whole index is large.
class IndexReader final : public json::json_sax_t {
 public:
  IndexReader(fs::path index, const Parts& parts) : index_(std::move(index)), parts_(parts) {}

  TensorFiles read() && {
    json::sax_parse(read_text(index_, kMaxIndexBytes), this);
    if (!saw_map_) refuse_file(index_, "has no weight_map");
    return std::move(files_);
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
    if (!in_map_ || !holds_any(key_, parts_)) return true;
    // Only the name is checked: a hub's cache links each file to a blob in another folder.
    if (file.empty() || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      refuse_file(index_, fmt::format("puts {} in {}, wanted the name of a file in its own folder",
                                      in_quotes(key_), in_quotes(file)));
    }
    files_[key_] = index_.parent_path() / file;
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

  fs::path index_;
  const Parts& parts_;
  std::string key_;
  int depth_ = 0;
  bool in_map_ = false;
  bool saw_map_ = false;
  TensorFiles files_;
};

// A broken link counts, so that the error names it.
bool is_there(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

// An index, or else the files themselves.
struct Weights {
  fs::path index;
  std::set<fs::path> files;

  [[nodiscard]] bool found() const { return !index.empty() || !files.empty(); }
};

Weights weights_named(const fs::path& folder, const std::string& stem) {
  // As in transformers, a single file wins over an index that an earlier save left behind.
  if (const fs::path single = folder / (stem + kSingleFile); is_there(single))
    return {{}, {single}};
  if (const fs::path index = folder / (stem + kIndex); is_there(index)) return {index, {}};
  Weights weights;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(stem) && name.ends_with(kSingleFile)) weights.files.insert(entry.path());
  }
  return weights;
}

// Mistral's own files are "consolidated". A folder may hold the same weights in both forms.
Weights weights_in(const fs::path& folder) {
  Weights weights = weights_named(folder, "model");
  return weights.found() ? weights : weights_named(folder, "consolidated");
}

}  // namespace

bool has_weights(const fs::path& folder) { return weights_in(folder).found(); }

TensorFiles find_tensors(const fs::path& folder, const Parts& parts) {
  const Weights weights = weights_in(folder);
  if (!weights.found()) {
    refuse_file(folder, fmt::format("holds neither model{} nor model{}, nor Mistral's consolidated "
                                    "ones; weights in other formats are not read",
                                    kSingleFile, kIndex));
  }
  if (!weights.index.empty()) return IndexReader(weights.index, parts).read();
  TensorFiles found;
  for (const fs::path& path : weights.files) {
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
