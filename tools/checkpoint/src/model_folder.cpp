#include "checkpoint/model_folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "checkpoint/safetensors.hpp"
#include "text/json.hpp"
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

// A whole index is large, so the parser keeps none of it.
Index read_index(const fs::path& folder, const fs::path& path, const Parts& parts) {
  using Event = json::parse_event_t;
  std::optional<Index> index;
  std::string section;
  std::string name;
  const auto visit = [&](int depth, Event event, const json& parsed) {
    if (depth > kMaxIndexDepth)
      refuse_at(path, fmt::format("nested more than {} deep", kMaxIndexDepth));
    if (event == Event::key) {
      parsed.get_to(depth == 1 ? section : name);
    } else if (section == "weight_map" && depth == 1 && event == Event::object_start) {
      index.emplace();
    } else if (section == "weight_map" && depth == 2 && index) {
      if (!parsed.is_string()) refuse_at(path, "gives no file name for " + in_quotes(name));
      const auto& file = parsed.get_ref<const std::string&>();
      index->shards.insert(file);
      if (!holds_any(name, parts)) return false;
      if (!stays_inside(file)) {
        refuse_at(path, fmt::format("puts {} in {}, wanted the name of a file in its own folder",
                                    in_quotes(name), in_quotes(file)));
      }
      index->wanted[name] = folder / file;
    }
    return event == Event::object_start;
  };
  try {
    std::ignore = json::parse(read_bytes(path, kMaxIndexBytes), visit);
  } catch (const json::exception& failure) {
    refuse_at(path, json_complaint(failure));
  }
  if (!index) refuse_at(path, "has no weight_map");
  return *std::move(index);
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
  for (const std::string& shard : read_index(folder_, index_, {}).shards) {
    files.insert(folder_ / shard);
  }
  return files;
}

TensorFiles ModelFolder::find_tensors(const Parts& parts) const {
  if (!has_weights() && !named_.empty()) {
    refuse_at(folder_, fmt::format("the config's transformers_weights is {}, wanted a *{} or *{} "
                                   "file that is in this folder",
                                   in_quotes(named_), kSingleFile, kIndex));
  }
  if (!has_weights()) {
    refuse_at(folder_, fmt::format("holds neither model{} nor model{}, nor Mistral's "
                                   "consolidated ones; weights in other formats are not read",
                                   kSingleFile, kIndex));
  }
  if (!index_.empty()) return read_index(folder_, index_, parts).wanted;
  TensorFiles found;
  for (const fs::path& path : unindexed_) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries()) {
      if (!holds_any(name, parts) || found.emplace(name, path).second) continue;
      refuse_at(path, fmt::format("holds {}, as {} does, and no index says which counts",
                                  in_quotes(name), in_quotes(found[name].filename().string())));
    }
  }
  return found;
}

}  // namespace moe_router::checkpoint
