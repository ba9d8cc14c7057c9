// The queues that a router has been given. Calls look theirs up here, so the table has a fixed size
// and takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>

#include "device.hpp"

namespace moe_router::xpu {

class SeenQueues {
 public:
  [[nodiscard]] bool holds(const sycl::queue& queue) const {
    bool found = false;
    each([&](const sycl::queue& seen) { found = found || seen == queue; });
    return found;
  }

  // Keeps a copy, since the caller's may go while its work is still queued. False if it is full.
  // Two threads that bring the same new queue at once take an entry each, which does no harm.
  bool add(const sycl::queue& queue) {
    size_t index = taken_.load();
    do {
      if (index == entries_.size()) return false;
    } while (!taken_.compare_exchange_weak(index, index + 1));
    entries_[index].queue = queue;
    entries_[index].ready.store(true, std::memory_order_release);
    return true;
  }

  template <class Visit>
  void each(Visit visit) const {
    for (const Entry& entry : std::span(entries_).first(taken_.load())) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `ready` is the check
      if (entry.ready.load(std::memory_order_acquire)) visit(*entry.queue);
    }
  }

 private:
  struct Entry {
    std::optional<sycl::queue> queue;
    std::atomic<bool> ready;
  };

  std::array<Entry, 128> entries_;
  std::atomic<size_t> taken_;
};

}  // namespace moe_router::xpu
