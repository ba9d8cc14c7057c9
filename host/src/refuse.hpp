// Refusing a wrong call to the C API.
#pragma once

#include "moe_router/kit/refusals.hpp"

namespace moe_router {

using kit::refuse_call;
using kit::refuse_null;

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

}  // namespace moe_router
