#include "checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "text/text.hpp"

namespace moe_router::checkpoint {

File::File(const std::string& path, int flags, std::string name)
    : name_(std::move(name)),
      for_writing_((flags & O_ACCMODE) != O_RDONLY),
      descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail();
}

File::File(int descriptor, std::string name)
    : name_(std::move(name)),
      for_writing_(true),
      descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  if (descriptor_ < 0) fail();
}

File::~File() { close(descriptor_); }

uint64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail();
  if (!S_ISREG(status.st_mode)) refuse_at(name_, "is a folder, pipe or device, wanted a file");
  return status.st_size;
}

void File::read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), offset));
    if (done < 0) fail();
    if (done == 0) refuse_at(name_, "the file was truncated while it was read");
    bytes = bytes.subspan(done);
    offset += done;
  }
}

void File::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (done < 0) fail();
    bytes = bytes.subspan(done);
  }
}

void File::flush_to_disk() const {
  if (fsync(descriptor_) != 0) fail();
}

void File::fail() const {
  const std::string cause = std::generic_category().message(errno);
  refuse_at(name_, (for_writing_ ? "cannot write it: " : "cannot read it: ") + cause);
}

}  // namespace moe_router::checkpoint
