// Memory that shows when a backend strays from it.
#pragma once

#include <functional>
#include <memory>

#include "cases/tensor.hpp"

namespace moe_router::conformance {

// A device's own memory. Left empty, it stands for ordinary memory.
struct DeviceMemory {
  std::function<std::shared_ptr<void>(uint64_t size)> allocate;  // aligned to 256 bytes
  std::function<void(void* to, const void* from, uint64_t size, moer_copy_direction)> copy;
};

// A block between canaries, and in ordinary memory between guard pages too.
class FencedBuffer {
 public:
  // The block starts full of canaries. Edge::kElementAligned is aligned to `alignment` and no more.
  FencedBuffer(DeviceMemory device, uint64_t size, uint64_t alignment, Edge edge);

  // Null for an empty block.
  [[nodiscard]] void* data() const { return size_ == 0 ? nullptr : start() + before_; }
  void write(const std::vector<unsigned char>& bytes) const;
  [[nodiscard]] std::vector<unsigned char> read() const { return read(before_, size_); }
  // "before the start" or "past the end" if a canary there is gone, and otherwise null.
  [[nodiscard]] const char* breach() const;

 private:
  [[nodiscard]] unsigned char* start() const { return static_cast<unsigned char*>(region_.get()); }
  [[nodiscard]] std::vector<unsigned char> read(uint64_t offset, uint64_t size) const;
  void copy(void* to, const void* from, uint64_t size, moer_copy_direction direction) const;

  DeviceMemory device_;
  std::shared_ptr<void> region_;
  uint64_t size_;
  uint64_t before_ = 0;
  uint64_t after_ = 0;
};

}  // namespace moe_router::conformance
