#include "driver/timing.hpp"

#include <algorithm>
#include <chrono>

namespace moe_router::conformance {
namespace {

double microseconds_of(const Contender& contender, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  contender(calls);
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count();
}

// Each count is tried twice, so that neither a cold start nor one interruption makes a short turn
// look long enough.
int64_t calls_per_turn(const Contender& contender, double turn_microseconds) {
  int64_t calls = 1;
  const auto is_long_enough = [&] {
    return microseconds_of(contender, calls) >= turn_microseconds;
  };
  for (int long_turns = 0; long_turns < 2;) {
    long_turns = is_long_enough() ? long_turns + 1 : 0;
    if (long_turns == 0) calls *= 2;
  }
  return calls;
}

}  // namespace

std::vector<Timing> time_in_turns(const std::vector<Contender>& contenders,
                                  const Schedule& schedule) {
  std::vector<int64_t> calls;
  calls.reserve(contenders.size());
  for (const Contender& contender : contenders) {
    calls.push_back(calls_per_turn(contender, schedule.turn_microseconds));
  }

  std::vector<std::vector<double>> turns(contenders.size());
  double seconds = 0;
  for (int turn = 0; turn < schedule.turns || seconds < schedule.seconds; ++turn) {
    if (schedule.progress) schedule.progress(std::min(1.0, seconds / schedule.seconds));
    for (size_t i = 0; i < contenders.size(); ++i) {
      const double microseconds = microseconds_of(contenders[i], calls[i]);
      turns[i].push_back(microseconds / static_cast<double>(calls[i]));
      seconds += microseconds * 1e-6;
    }
  }

  std::vector<Timing> timings;
  for (size_t i = 0; i < contenders.size(); ++i) {
    std::ranges::sort(turns[i]);
    timings.push_back(
        {turns[i][turns[i].size() / 2], turns[i][0], calls[i] * std::ssize(turns[i])});
  }
  return timings;
}

}  // namespace moe_router::conformance
