#include "support/paths.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace moe_router::test {

namespace fs = std::filesystem;

fs::path source_dir() { return MOER_SOURCE_DIR; }
fs::path build_dir() { return MOER_BUILD_DIR; }

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

TempDir::TempDir() {
  std::string name = fs::temp_directory_path() / "moe-router-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempDir::write(const std::string& name, std::string_view contents) {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << contents;
  return file;
}

}  // namespace moe_router::test
