// Finds plugins by their file names, without opening any.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace moe_router {

struct PluginFile {
  std::string name;            // the <name> of libmoe_router_<name>.so
  std::filesystem::path path;  // absolute
};

class SearchPath {
 public:
  // `plugin_dirs`, then MOE_ROUTER_PLUGIN_PATH, then moe_router/ beside this library.
  explicit SearchPath(std::vector<std::filesystem::path> plugin_dirs);

  // For a message: the paths at which `name` is looked for, or the first and the last of many.
  [[nodiscard]] std::string places(const std::string& name) const;
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& name) const;
  // The first file of each name: by folder, then by name.
  [[nodiscard]] std::vector<PluginFile> list() const;

 private:
  std::vector<std::filesystem::path> folders_;  // each once
};

}  // namespace moe_router
