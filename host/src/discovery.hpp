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

  // Each path at which `name` is looked for, in order. `name` may hold a "*", for a message.
  [[nodiscard]] std::vector<std::filesystem::path> places(const std::string& name) const;
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& name) const;
  // The first file of each name: by folder, then by name.
  [[nodiscard]] std::vector<PluginFile> list() const;

 private:
  std::vector<std::filesystem::path> folders_;
};

}  // namespace moe_router
