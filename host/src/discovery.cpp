#include "discovery.hpp"

#include <dirent.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <memory>
#include <set>

#include "text/text.hpp"

namespace moe_router {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "libmoe_router_";
constexpr std::string_view kSuffix = ".so";

std::array<char, PATH_MAX> locate_this_library() noexcept {
  std::array<char, PATH_MAX> path{};
  Dl_info library{};
  if (dladdr(&kPrefix, &library) == 0 || realpath(library.dli_fname, path.data()) == nullptr) {
    return {};
  }
  return path;
}

// Found at load, since the loader's own name for it may be relative to the folder of that moment.
const std::array<char, PATH_MAX> kThisLibrary = locate_this_library();

// Not fs::directory_iterator, which in libstdc++ ends the process when an allocation fails.
std::set<std::string> plugin_names_in(const fs::path& folder) {
  std::set<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> files(opendir(folder.c_str()), closedir);
  if (!files && errno == ENOMEM) throw std::bad_alloc();
  while (const dirent* entry = files ? readdir(files.get()) : nullptr) {
    const std::string_view file = entry->d_name;
    const size_t affixes = kPrefix.size() + kSuffix.size();
    if (file.size() > affixes && file.starts_with(kPrefix) && file.ends_with(kSuffix)) {
      names.emplace(file.substr(kPrefix.size(), file.size() - affixes));
    }
  }
  return names;
}

fs::path file_of(const fs::path& folder, const std::string& name) {
  return folder / std::string(kPrefix).append(name).append(kSuffix);
}

}  // namespace

SearchPath::SearchPath(std::vector<fs::path> plugin_dirs) {
  const char* variable = secure_getenv("MOE_ROUTER_PLUGIN_PATH");
  for (const std::string_view entry : split(variable != nullptr ? variable : "", ':')) {
    // Unlike in PATH, an empty entry is not the working directory.
    if (!entry.empty()) plugin_dirs.push_back(fs::absolute(entry));
  }
  if (kThisLibrary[0] != '\0') {
    plugin_dirs.push_back(fs::path(kThisLibrary.data()).parent_path() / "moe_router");
  }
  std::set<fs::path> seen;
  for (const fs::path& folder : plugin_dirs) {
    if (seen.insert(folder / "").second) folders_.push_back(folder);
  }
}

std::string SearchPath::places(const std::string& name) const {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> paths;
  for (size_t i = 0; i < std::min(folders_.size(), kMostShown); ++i) {
    paths.push_back(file_of(folders_[i], name));
  }
  if (folders_.size() > kMostShown) {
    paths.back() = std::to_string(folders_.size() - kMostShown) + " more";
    paths.push_back(file_of(folders_.back(), name));
  }
  return joined(paths, " or ");
}

std::optional<fs::path> SearchPath::find(const std::string& name) const {
  for (const fs::path& folder : folders_) {
    if (fs::path path = file_of(folder, name); is_there(path)) return path;
  }
  return std::nullopt;
}

std::vector<PluginFile> SearchPath::list() const {
  std::vector<PluginFile> files;
  std::set<std::string> seen;
  for (const fs::path& folder : folders_) {
    for (const std::string& name : plugin_names_in(folder)) {
      if (seen.insert(name).second) files.push_back({name, file_of(folder, name)});
    }
  }
  return files;
}

}  // namespace moe_router
