// Stands in for your device's driver, with ordinary memory and the calling thread. Replace it.
#pragma once

#include <cstdint>
#include <cstring>
#include <new>

#include "moe_router/kit/float_mode.hpp"

namespace acme::driver {

using Stream = void*;  // null is the default stream

inline int device_count() { return 1; }

inline void* allocate(uint64_t size) { return operator new (size, std::align_val_t{256}); }
inline void deallocate(void* memory) { operator delete (memory, std::align_val_t{256}); }

// Queued on the stream, as launch is.
inline void copy(Stream /*stream*/, void* to, const void* from, uint64_t size) {
  if (size != 0) std::memcpy(to, from, size);
}

// Queues kernel(block) for each block. A real driver copies the kernel's arguments, and returns.
template <class Kernel>
void launch(Stream /*stream*/, int64_t blocks, Kernel kernel) {
  const moe_router::kit::StandardFloatMode mode;
  for (int64_t block = 0; block < blocks; ++block) kernel(block);
}

inline void synchronize(Stream /*stream*/) {}

}  // namespace acme::driver
