// A GPU block's threads on a CPU. Each is a fiber that runs until its next shuffle, vote or
// barrier.
#pragma once

#include <cstdint>
#include <experimental/source_location>
#include <functional>
#include <memory>
#include <source_location>
#include <span>

namespace moe_router::test {

class Threads {
 public:
#if defined(__cpp_lib_source_location)
  using Site = std::source_location;
#else  // clang 14
  using Site = std::experimental::source_location;
#endif

  Threads();
  ~Threads();

  // Runs body(thread) in each of `count` threads, in warps of `width`. Throws if a warp's lanes, or
  // at a barrier all threads, do not meet at the same place.
  //
  // A warp runs on to its next barrier before another starts, and the order of warps and lanes is
  // reversed from one run to the next, so that a missing sync changes the answer.
  void run(int count, int width, const std::function<void(int thread)>& body);

  // Waits for the warp's other lanes to come to `site`, and gives the values that all have brought.
  std::span<const uint32_t> meet_warp(int thread, uint32_t value, const Site& site);
  void meet_block(int thread, const Site& site);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace moe_router::test
