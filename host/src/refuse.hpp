// Refusing a wrong call to the C API.
#pragma once

#include "checks/refusals.hpp"

namespace moe_router {

using checks::refuse_call;
using checks::refuse_null;

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) refuse_null(name);
  return *pointer;
}

}  // namespace moe_router
