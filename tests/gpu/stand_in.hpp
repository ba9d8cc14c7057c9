// A warp on a CPU, so that the kernel's own source runs in every test run. Each lane is a fiber
// that runs until its next shuffle, vote or sync.
#pragma once

#include <algorithm>
#include <experimental/source_location>
#include <functional>
#include <memory>
#include <source_location>
#include <span>

#include "gpu/job.hpp"

namespace moe_router::test {

class Lanes {
 public:
#if defined(__cpp_lib_source_location)
  using Site = std::source_location;
#else  // clang 14
  using Site = std::experimental::source_location;
#endif

  Lanes(int width, int scratch_words);
  ~Lanes();

  // Runs body(lane) in every lane. Throws if the lanes do not all meet at the same places.
  // Scratch starts as junk, and the lanes' order turns round from one run to the next, so that a
  // missing sync changes the answer.
  void run(const std::function<void(int lane)>& body);

  // Waits for the other lanes to come to `site`, and gives the values that all have brought.
  std::span<const uint32_t> meet(int lane, uint32_t value, const Site& site);

  [[nodiscard]] uint32_t* scratch() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// The interface that gpu/warp.hpp describes.
template <int kLanes>
class StandInWarp {
 public:
  static constexpr int kWidth = kLanes;
  using Site = Lanes::Site;

  StandInWarp(Lanes& lanes, int lane) : lanes_(lanes), lane_(lane) {}

  [[nodiscard]] int lane() const { return lane_; }
  [[nodiscard]] uint32_t* scratch() const { return lanes_.scratch(); }
  static void add_one(int32_t* count) { __atomic_fetch_add(count, 1, __ATOMIC_RELAXED); }
  // NaN for operands that a GPU need not get right.
  static float quotient(float a, float b) {
    const auto fit = [](float unit, float other) {
      return unit >= 1 && unit <= 2 && other >= 0x1p-90F && other <= 0x1p90F;
    };
    return fit(a, b) || fit(b, a) ? a / b : NAN;
  }

  uint32_t exchange(uint32_t value, int bits, Site site = Site::current()) const {
    return lanes_.meet(lane_, value, site)[lane_ ^ bits];
  }
  uint32_t ballot(bool vote, Site site = Site::current()) const {
    return sum(vote ? 1U << lane_ : 0U, site);
  }
  uint32_t max(uint32_t value, Site site = Site::current()) const {
    return std::ranges::max(lanes_.meet(lane_, value, site));
  }
  uint32_t min(uint32_t value, Site site = Site::current()) const {
    return std::ranges::min(lanes_.meet(lane_, value, site));
  }
  uint32_t sum(uint32_t value, Site site = Site::current()) const {
    uint32_t total = 0;
    for (const uint32_t each : lanes_.meet(lane_, value, site)) total += each;
    return total;
  }
  void sync(Site site = Site::current()) const { lanes_.meet(lane_, 0, site); }

 private:
  Lanes& lanes_;
  int lane_;
};

// Runs the kernel of this kind on each of the job's rows. `width` is 16 or 32.
void run_on_stand_in(int width, const simt::Job& job, simt::Kind kind);

}  // namespace moe_router::test
