// `paths`: where an install tree or a wheel keeps what a build needs.
#include <fmt/format.h>

#include <array>
#include <filesystem>

#include "command.hpp"
#include "text/json.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

namespace fs = std::filesystem;

struct Folder {
  const char* name;
  const char* from_bin;
  const char* holds;
};

constexpr std::array kFolders{
    Folder{"include", MOER_BIN_TO_INCLUDE, "moe_router/router.h"},
    Folder{"lib", MOER_BIN_TO_LIB, "libmoe_router.so"},
    Folder{"cmake", MOER_BIN_TO_LIB "/cmake/moe_router", "moe_router-config.cmake"},
    Folder{"pkgconfig", MOER_BIN_TO_LIB "/pkgconfig", "moe_router.pc"},
};

std::string locate(const Folder& folder) {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path path = fs::weakly_canonical(bin / folder.from_bin);
  if (!fs::exists(path / folder.holds)) {
    throw std::runtime_error(fmt::format(
        "{} is not in {}: this command was not installed with the development files, as "
        "`cmake --install` and pip install it",
        folder.holds, path.string()));
  }
  return path;
}

class Paths final : public Command {
  Options options() override {
    return {choice("NAME", "TEXT", "Print one folder alone: include, lib, cmake or pkgconfig",
                   kFolders, only_),
            flag("--json", "Print JSON", json_)};
  }

  void run() override {
    Json found = Json::object();
    for (const Folder& folder : kFolders) {
      if (only_ == nullptr || only_ == &folder) found[folder.name] = locate(folder);
    }
    if (json_) {
      fmt::print("{}\n", json_text(found));
    } else if (only_ != nullptr) {
      fmt::print("{}\n", locate(*only_));  // as it is, for a build to use
    } else {
      for (const Folder& folder : kFolders)
        fmt::print("{:9}  {}\n", folder.name, printable(locate(folder)));
    }
  }

  const Folder* only_ = nullptr;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> paths_command() { return std::make_unique<Paths>(); }

}  // namespace moe_router::cli
