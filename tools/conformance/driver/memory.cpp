#include "driver/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "moe_router/kit/sizes.hpp"

namespace moe_router::conformance {
namespace {

constexpr uint64_t kMargin = 256;
constexpr uint64_t kLargestFill = uint64_t{1} << 20;

using kit::round_up;

uint64_t page_size() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

// `size` is a whole number of pages.
std::shared_ptr<void> map_between_guards(uint64_t size) {
  const uint64_t whole = size + 2 * page_size();
  void* mapping = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  std::shared_ptr<void> inner(static_cast<char*>(mapping) + page_size(),
                              [=](void*) { munmap(mapping, whole); });
  if (mprotect(inner.get(), size, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return inner;
}

}  // namespace

FencedBuffer::FencedBuffer(DeviceMemory device, uint64_t size, uint64_t alignment, Edge edge)
    : device_(std::move(device)), size_(size) {
  if (size == 0) return;
  const bool guarded = !device_.allocate;
  const uint64_t unit = std::max(kMargin, 2 * alignment);
  const uint64_t total = round_up(size + 3 * unit + kMargin, guarded ? page_size() : kMargin);
  region_ = guarded ? map_between_guards(total) : device_.allocate(total);

  const auto address = reinterpret_cast<uintptr_t>(start());
  const uint64_t aligned = round_up(address + kMargin, unit) - address;
  switch (edge) {
    case Edge::kEndsAtGuard: before_ = guarded ? total - size : aligned; break;
    case Edge::kStartsAtGuard: before_ = guarded ? 0 : aligned + alignment; break;
    case Edge::kAligned: before_ = aligned; break;
    case Edge::kElementAligned: before_ = aligned + alignment; break;
  }
  after_ = total - before_ - size;
  const std::vector<unsigned char> canaries(std::min(total, kLargestFill), kCanary);
  for (uint64_t done = 0; done < total; done += kLargestFill) {
    copy(start() + done, canaries.data(), std::min(total - done, kLargestFill),
         MOER_COPY_TO_DEVICE);
  }
}

void FencedBuffer::write(const std::vector<unsigned char>& bytes) const {
  copy(data(), bytes.data(), std::min<uint64_t>(size_, bytes.size()), MOER_COPY_TO_DEVICE);
}

const char* FencedBuffer::breach() const {
  const auto intact = [&](uint64_t offset, uint64_t size) {
    return read(offset, size) == std::vector<unsigned char>(size, kCanary);
  };
  if (!intact(0, before_)) return "before the start";
  return intact(before_ + size_, after_) ? nullptr : "past the end";
}

std::vector<unsigned char> FencedBuffer::read(uint64_t offset, uint64_t size) const {
  std::vector<unsigned char> bytes(size);
  copy(bytes.data(), start() + offset, size, MOER_COPY_TO_HOST);
  return bytes;
}

void FencedBuffer::copy(void* to, const void* from, uint64_t size,
                        moer_copy_direction direction) const {
  if (size == 0) return;
  if (device_.copy) return device_.copy(to, from, size, direction);
  std::memcpy(to, from, size);
}

}  // namespace moe_router::conformance
