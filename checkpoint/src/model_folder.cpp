#include "checkpoint/model_folder.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/safetensors.hpp"
#include "text/text.hpp"

namespace moe_router::checkpoint {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
// About a million and a half tensors; the largest models have half a million.
constexpr size_t kMaxIndexBytes = size_t{192} << 20;
constexpr int kMaxIndexDepth = 16;

// Keeps only the wanted entries of "weight_map", since a whole index is large.
class IndexReader final : public json::json_sax_t {
 public:
  IndexReader(fs::path index, std::string_view part) : index_(std::move(index)), part_(part) {}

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
    if (!in_map_ || key_.find(part_) == std::string::npos) return true;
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
  std::string_view part_;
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

std::set<fs::path> weight_files(const fs::path& folder) {
  if (is_there(folder / kSingleFile)) return {folder / kSingleFile};
  std::set<fs::path> files;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model") && name.ends_with(".safetensors")) files.insert(entry.path());
  }
  return files;
}

}  // namespace

bool has_weights(const fs::path& folder) {
  return is_there(folder / kIndex) || !weight_files(folder).empty();
}

TensorFiles find_tensors(const fs::path& folder, std::string_view part) {
  if (!has_weights(folder)) {
    refuse_file(folder,
                fmt::format("holds neither {} nor {}; weights in other formats are not read",
                            kSingleFile, kIndex));
  }
  // As in transformers, a single file wins over an index that an earlier save left behind.
  if (is_there(folder / kIndex) && !is_there(folder / kSingleFile)) {
    return IndexReader(folder / kIndex, part).read();
  }
  TensorFiles found;
  for (const fs::path& path : weight_files(folder)) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries()) {
      if (name.find(part) == std::string::npos || found.emplace(name, path).second) continue;
      refuse_file(path, fmt::format("holds {}, as {} does, and no index says which counts",
                                    in_quotes(name), in_quotes(found[name].filename().string())));
    }
  }
  return found;
}

}  // namespace moe_router::checkpoint
