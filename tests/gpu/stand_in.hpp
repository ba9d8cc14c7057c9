// The stand-in for a GPU, on which the kernels' own source runs in every test run.
#pragma once

#include <algorithm>
#include <cmath>

#include "gpu/kernels.hpp"
#include "gpu/threads.hpp"

namespace moe_router::test {

// A simt::BlockLike.
template <int kLanes>
struct StandInBlock {
  static constexpr int kWidth = kLanes;
  using Site = Threads::Site;

  Threads& threads;
  simt::Grid grid;
  uint32_t* shared_memory;
  int block, thread;

  static void add_one(int32_t* count) { __atomic_fetch_add(count, 1, __ATOMIC_RELAXED); }
  // Both are NaN for operands that a GPU need not get right.
  static float quotient(float a, float b) {
    const auto fit = [](float unit, float other) {
      return unit >= 1 && unit <= 4 && is_ordinary(other);
    };
    return fit(a, b) || fit(b, a) ? a / b : NAN;
  }
  static float root(float a) { return is_ordinary(a) ? std::sqrt(a) : NAN; }
  static bool is_ordinary(float a) { return a >= 0x1p-90F && a <= 0x1p90F; }

  [[nodiscard]] int lane() const { return thread % kWidth; }
  uint32_t shuffle(uint32_t value, int from, Site site = Site::current()) const {
    return threads.meet_warp(thread, value, site)[from];
  }
  uint32_t shuffle_xor(uint32_t value, int bits, Site site = Site::current()) const {
    return threads.meet_warp(thread, value, site)[lane() ^ bits];
  }
  uint32_t ballot(bool vote, Site site = Site::current()) const {
    return sum(vote ? 1U << lane() : 0U, site);
  }
  uint32_t max(uint32_t value, Site site = Site::current()) const {
    return std::ranges::max(threads.meet_warp(thread, value, site));
  }
  uint32_t min(uint32_t value, Site site = Site::current()) const {
    return std::ranges::min(threads.meet_warp(thread, value, site));
  }
  uint32_t sum(uint32_t value, Site site = Site::current()) const {
    uint32_t total = 0;
    for (const uint32_t each : threads.meet_warp(thread, value, site)) total += each;
    return total;
  }
  void sync_warp(Site site = Site::current()) const { threads.meet_warp(thread, 0, site); }

  [[nodiscard]] int index() const { return block; }
  [[nodiscard]] int blocks() const { return static_cast<int>(grid.blocks); }
  [[nodiscard]] int warp() const { return thread / kWidth; }
  [[nodiscard]] int warps() const { return grid.threads / kWidth; }
  [[nodiscard]] uint32_t* shared() const { return shared_memory; }
  void sync_block(Site site = Site::current()) const { threads.meet_block(thread, site); }
};

// Runs a kernel of simt::AllKernels, in warps of 16 or 32. Shared memory starts as junk, and the
// order of the blocks is reversed from one launch to the next. Throws for a grid past the limits.
void run_on_stand_in(int width, int kernel, const simt::Grid& grid, const void* job);

// A simt::QueueLike that runs each kernel at once.
template <int kLanes>
struct StandInQueue {
  static constexpr int kWidth = kLanes;
  static constexpr int64_t kMaxBlocks = 100;  // so that small tests need more
  using SelectKernels = simt::AllSelectKernels;

  template <class Kernel>
  void load() const {}

  template <class Kernel>
  void launch(const simt::Grid& grid, const typename Kernel::Job& job) const {
    run_on_stand_in(kWidth, simt::AllKernels::index_of<Kernel>(), grid, &job);
  }
};

}  // namespace moe_router::test
