// Times contenders in turns within one process, so that noise falls on all of them alike.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace moe_router::conformance {

// Makes the given number of calls, and returns when the device has done them.
using Contender = std::function<void(int64_t calls)>;

template <class Once>
Contender repeating(Once once) {
  return [once](int64_t calls) mutable {
    for (int64_t i = 0; i < calls; ++i) once();
  };
}

// Timing goes on until both `turns` and `seconds` are reached.
struct Schedule {
  int turns = 15;
  double turn_microseconds = 3000;  // at least; it hides the clock and the wait for a device
  double seconds = 0;
  std::function<void(double share_of_seconds)> progress = {};
};

struct Timing {
  double microseconds;  // per call, in the median turn
  double fastest_microseconds;
  int64_t calls;
};

std::vector<Timing> time_in_turns(const std::vector<Contender>& contenders,
                                  const Schedule& schedule = {});

}  // namespace moe_router::conformance
