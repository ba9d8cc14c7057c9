#pragma once

#include <functional>
#include <string>

#include "batch.hpp"

namespace moe_router::cli {

// Per call.
struct Timing {
  double median_microseconds;
  double fastest_microseconds;
  int64_t calls;
};

// Times runs of calls that are long enough to hide the clock and the wait for a device, for about
// `seconds`. Between runs it tells `progress` the share that is done.
Timing time_batch(Batch& batch, double seconds, const std::function<void(double)>& progress = {});

// Three or more significant digits, with no exponent.
std::string rounded(double value);

}  // namespace moe_router::cli
