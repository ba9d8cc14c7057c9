// How `route` and `bench` time a call, and print the figure.
#pragma once

#include <fmt/format.h>

#include "driver/timing.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

// A GPU's synchronization takes some 10 µs, which turns of 2 ms hide.
inline conformance::Schedule schedule_of(double seconds) {
  return {.turns = 3, .turn_microseconds = 2000, .seconds = seconds};
}

// Waits for the router's device once, after a turn's last call.
template <class Once>
conformance::Contender calls_on(const Router& router, Once once) {
  return [&router, once](int64_t calls) {
    for (int64_t i = 0; i < calls; ++i) once();
    router.synchronize();
  };
}

// Three or more significant digits, with no exponent.
inline std::string rounded(double value) {
  return fmt::format("{:.{}f}", value, int{value < 100} + int{value < 10} + int{value < 1});
}

}  // namespace moe_router::cli
