// An open file whose failures are Errors that name it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace moe_router::checkpoint {

class File {
 public:
  // `flags` are those of open(2), and `name` stands for `path` in messages.
  File(const std::string& path, int flags, std::string name);
  // Writes to a descriptor that is open already, and leaves it open.
  File(int descriptor, std::string name);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  // Refuses all but regular files.
  [[nodiscard]] uint64_t size() const;
  void read(uint64_t offset, std::span<std::byte> bytes) const;
  void write(std::span<const std::byte> bytes) const;
  void flush_to_disk() const;

 private:
  [[noreturn]] void fail() const;

  std::string name_;
  bool for_writing_;
  int descriptor_;
};

}  // namespace moe_router::checkpoint
