#include "gil.hpp"

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

namespace moe_router::python {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kLongestWait = std::chrono::milliseconds(200);
// The pause ends by itself, in case a program runs its exit functions and then goes on.
constexpr auto kPause = std::chrono::seconds(2);

std::optional<Clock::time_point> paused_until;
std::thread::id exiting_thread;

// The living threads that have made a call and are not paused.
std::atomic<int> callers{0};

struct Caller {
  Caller() { ++callers; }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() { --callers; }
};

}  // namespace

void enter_call() {
  thread_local const Caller caller;
  if (!paused_until || std::this_thread::get_id() == exiting_thread) [[likely]] {
    return;
  }
  const Clock::time_point until = *paused_until;
  const GilReleased unlocked;
  --callers;
  std::this_thread::sleep_until(until);
  ++callers;
}

void pause_other_threads() {
  exiting_thread = std::this_thread::get_id();
  enter_call();
  const Clock::time_point start = Clock::now();
  paused_until = start + kPause;
  while (callers > 1 && Clock::now() < start + kLongestWait) {
    const GilReleased unlocked;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace moe_router::python
