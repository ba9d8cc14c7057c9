// The tensors in a model's folder, in one safetensors file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace moe_router::checkpoint {

// A tensor's name, and the file that holds it.
using TensorFiles = std::map<std::string, std::filesystem::path>;

// The weights that transformers would load from a folder, or else Mistral's.
class ModelFolder {
 public:
  // `named` is the config's `transformers_weights`, or empty.
  ModelFolder(std::filesystem::path folder, const std::string& named);

  [[nodiscard]] const std::filesystem::path& path() const { return folder_; }
  [[nodiscard]] bool has_weights() const;
  // The index and each shard, there or not.
  [[nodiscard]] std::set<std::filesystem::path> files() const;
  // The tensors whose names contain one of `parts`. If there is an index, no shard is opened.
  [[nodiscard]] TensorFiles find_tensors(const std::vector<std::string>& parts) const;

 private:
  void look_for(const std::string& stem);

  std::filesystem::path folder_;
  std::string named_;
  std::filesystem::path index_;
  std::set<std::filesystem::path> unindexed_;
};

}  // namespace moe_router::checkpoint
