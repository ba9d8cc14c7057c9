// Refusals of a wrong call, out of line so that a hot path holds no code that builds a message.
#pragma once

#include "moe_router/kit/error.hpp"

namespace moe_router {

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_call(const char* message) {
  throw Error(MOER_INVALID_ARGUMENT, message);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_null(const char* name) {
  throw Error(MOER_INVALID_ARGUMENT, std::string(name) + " is NULL, but is required");
}

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

}  // namespace moe_router
