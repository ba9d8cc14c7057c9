// Where a model's config is, from the path that a user gave.
#pragma once

#include <filesystem>

namespace moe_router::model {

// Both are absolute.
struct ConfigFiles {
  std::filesystem::path config;
  std::filesystem::path ref{};  // in a hub's cache, the file that named the snapshot
};

// Takes the config itself, its folder, or a model's folder in a Hugging Face hub cache.
ConfigFiles find_config(const std::filesystem::path& file_or_folder);

}  // namespace moe_router::model
