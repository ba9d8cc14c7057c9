#pragma once

#include <doctest/doctest.h>

#include <string>

#include "moe_router/kit/error.hpp"

namespace moe_router::test {

// The message with which `action` refuses its input.
template <class Action>
std::string refusal_of(Action action) {
  try {
    action();
  } catch (const Error& failure) {
    CHECK(failure.status() == MOER_INVALID_ARGUMENT);
    return failure.what();
  }
  return "(it was accepted)";
}

inline void check_holds(const std::string& text, const std::string& part) {
  CHECK_MESSAGE(text.find(part) != std::string::npos, "wanted \"", part, "\" in: ", text);
}

}  // namespace moe_router::test
