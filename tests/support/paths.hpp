// Where tests find the project, and where they write.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace moe_router::test {

std::filesystem::path source_dir();
std::filesystem::path build_dir();

std::string read_file(const std::filesystem::path& path);

// A new folder that is removed with this object.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // Makes any folders in `name` too, and returns the file's path.
  std::filesystem::path write(const std::string& name, std::string_view contents);

 private:
  std::filesystem::path path_;
};

}  // namespace moe_router::test
