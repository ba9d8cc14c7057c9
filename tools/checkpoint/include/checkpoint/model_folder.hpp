// The tensors in a model's folder, in one safetensors file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace moe_router::checkpoint {

// A tensor's name, and the file that holds it.
using TensorFiles = std::map<std::string, std::filesystem::path>;

bool has_weights(const std::filesystem::path& folder);

// The tensors whose names contain one of `parts`. If there is an index, no shard is opened.
TensorFiles find_tensors(const std::filesystem::path& folder,
                         const std::vector<std::string>& parts);

}  // namespace moe_router::checkpoint
