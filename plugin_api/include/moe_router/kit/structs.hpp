// Making and reading the ABI's size-prefixed structs.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "moe_router/kit/error.hpp"

namespace moe_router::kit {

// A zeroed struct that knows its size.
template <class Struct>
constexpr Struct sized() noexcept {
  Struct made{};
  made.struct_size = sizeof(Struct);
  return made;
}

// Above any struct that the ABI will have; a larger size was never set.
constexpr uint64_t kMaxStructSize = 4096;

// Copies a struct of another release: missing fields are zero, and unknown ones must be.
// Inlined, it would give a large stack frame to callers that seldom need it.
template <class Struct>
[[gnu::noinline]] Struct adopt(const Struct& given, const char* name) {
  const uint64_t size = given.struct_size;
  if (size == sizeof(Struct)) return given;
  if (size <= sizeof(uint64_t) || size > kMaxStructSize) {
    throw Error(MOER_INVALID_ARGUMENT, std::string(name) + ": struct_size is " +
                                           std::to_string(size) + ", wanted " +
                                           std::to_string(sizeof(Struct)));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(&given);
  const uint64_t known = std::min<uint64_t>(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    throw Error(MOER_UNSUPPORTED, std::string(name) + " sets a field of a later release");
  }
  Struct copy{};
  std::memcpy(&copy, bytes, known);
  copy.struct_size = sizeof(Struct);
  return copy;
}

// Writes as much of `value` as the caller's struct holds, and zeroes any rest.
template <class Struct>
void fill(Struct& target, const Struct& value) noexcept {
  const uint64_t size = target.struct_size;
  if (size <= sizeof(uint64_t) || size > kMaxStructSize) return;
  std::memset(&target, 0, size);
  std::memcpy(&target, &value, std::min<uint64_t>(size, sizeof(Struct)));
  target.struct_size = size;
}

}  // namespace moe_router::kit
