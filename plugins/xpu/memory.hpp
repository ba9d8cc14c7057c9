// A router's device memory. Unlike cudaFree, sycl::free need not wait for the memory's users, so
// this remembers the queues that the router has been given, and waits for them before it frees.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>
#include <unordered_set>
#include <utility>

#include "device.hpp"

namespace moe_router::xpu {

class Memory {
 public:
  explicit Memory(const sycl::queue& own_queue) : own_queue_(own_queue), queues_{own_queue} {}
  ~Memory() { free(nullptr); }

  // Keeps a copy, since the caller's may go while its work is still queued.
  void watch(const sycl::queue& queue) {
    const std::lock_guard lock(mutex_);
    queues_.insert(queue);
  }

  // Aligned as the ABI promises.
  [[nodiscard]] void* allocate(uint64_t size) const {
    void* memory = sycl::aligned_alloc_device(256, std::max<uint64_t>(size, 1), own_queue_);
    if (memory != nullptr) return memory;
    throw Error(MOER_OUT_OF_MEMORY,
                "the device has no room for " + std::to_string(size) + " bytes");
  }

  [[nodiscard]] std::shared_ptr<void> buffer(uint64_t size) {
    return {allocate(size), [this](void* memory) { free(memory); }};
  }

  // A queue that is recording a graph can't be waited for. The block then goes with a later one.
  void free(void* memory) noexcept {
    kit::guarded(nullptr, [&] {
      std::unique_lock lock(mutex_);
      if (memory != nullptr) unfreed_.push_back(memory);
      if (unfreed_.empty()) return;
      std::vector<sycl::queue> queues(queues_.begin(), queues_.end());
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
  std::mutex mutex_;  // never held while waiting, so that `route` never waits
  std::unordered_set<sycl::queue> queues_;
  std::vector<void*> unfreed_;
};

}  // namespace moe_router::xpu
