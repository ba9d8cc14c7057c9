// A router's device memory. Unlike cudaFree, sycl::free need not wait for the memory's users, so
// this remembers the queues that the router has been given, and waits for them before it frees.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "seen_queues.hpp"

namespace moe_router::xpu {

class Memory {
 public:
  explicit Memory(const sycl::queue& own_queue)
      : own_queue_(own_queue),
        followers_(own_queue.get_context(), own_queue.get_device(),
                   sycl::property::queue::in_order()) {
    queues_.add(own_queue_);
    queues_.add(followers_);
  }
  ~Memory() { free(nullptr); }

  // Runs `submit`, which puts work on `queue`, so that a later free waits for that work. It takes
  // no lock and allocates nothing.
  template <class Submit>
  void watching(sycl::queue& queue, Submit submit) {
    const bool seen = queues_.holds(queue) || queues_.add(queue);
    submit();
    // Where the table is full, a barrier on a queue that is in it stands for the work.
    if (seen || is_recording(queue)) return;
    const sycl::event end = queue.ext_oneapi_submit_barrier();
    followers_.submit([&](sycl::handler& handler) {
      handler.depends_on(end);  // as the barrier's own argument, it would make this thread wait
      handler.ext_oneapi_barrier();
    });
  }

  // Aligned as the ABI promises.
  [[nodiscard]] void* allocate(uint64_t size) const {
    void* memory = sycl::aligned_alloc_device(256, std::max<uint64_t>(size, 1), own_queue_);
    if (memory != nullptr) return memory;
    throw Error(MOER_OUT_OF_MEMORY,
                "the device has no room for " + std::to_string(size) + " bytes");
  }

  // A queue that is recording a graph can't be waited for. The block then goes with a later one.
  void free(void* memory) noexcept {
    kit::guarded(nullptr, [&] {
      std::unique_lock lock(mutex_);
      if (memory != nullptr) unfreed_.push_back(memory);
      if (unfreed_.empty()) return;
      std::vector<sycl::queue> queues;
      queues_.each([&](const sycl::queue& queue) { queues.push_back(queue); });
      if (std::ranges::any_of(queues, is_recording)) return;
      const std::vector<void*> blocks = std::exchange(unfreed_, {});
      lock.unlock();
      try {
        for (sycl::queue& queue : queues) drain(queue);
      } catch (const sycl::exception&) {  // as when another thread has just begun to record
        lock.lock();
        unfreed_.insert(unfreed_.end(), blocks.begin(), blocks.end());
        return;
      }
      for (void* block : blocks) sycl::free(block, own_queue_);
    });
  }

 private:
  static bool is_recording(const sycl::queue& queue) {
    return queue.ext_oneapi_get_state() == sycl::ext::oneapi::experimental::queue_state::recording;
  }

  // It polls, because queue.wait() can keep other threads from submitting to that queue.
  static void drain(sycl::queue& queue) {
    const sycl::event end = queue.ext_oneapi_submit_barrier();
    while (end.get_info<sycl::info::event::command_execution_status>() !=
           sycl::info::event_command_status::complete) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }

  sycl::queue own_queue_;
  sycl::queue followers_;
  SeenQueues queues_;
  std::mutex mutex_;  // for unfreed_
  std::vector<void*> unfreed_;
};

}  // namespace moe_router::xpu
