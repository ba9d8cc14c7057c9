#include "gpu/threads.hpp"

#include <sanitizer/asan_interface.h>

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <deque>
#include <stdexcept>
#include <string>

// Null unless AddressSanitizer is in the process. It must be told of each change of stack.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __asan_unpoison_memory_region

namespace moe_router::test {
namespace {

namespace context = boost::context;

struct Stack {
  const void* bottom = nullptr;
  size_t size = 0;
};

// `saved` is null when the stack that is left will never run again.
void leave_for(const Stack& stack, void** saved) {
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(saved, stack.bottom, stack.size);
}

Stack arrive(void* saved) {
  Stack from;
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(saved, &from.bottom, &from.size);
  return from;
}

// Unwinds a thread that waits for others that will never come.
struct Abandoned {};

}  // namespace

class Threads::State {
 public:
  ~State() {
    body_ = nullptr;
    for (Thread& thread : threads_) resume(thread);
  }

  void run(int count, int width, const std::function<void(int)>& body) {
    while (std::ssize(threads_) < count) start_thread();
    body_ = &body;
    width_ = width;
    backwards_ = !backwards_;
    do {
      for (int done = 0; done < count; done += width) {
        run_warp(backwards_ ? count - width - done : done);
      }
      require_one_site(0, count);
    } while (threads_[0].site != nullptr);
  }

  std::span<const uint32_t> meet(int index, uint32_t value, const Site& site, bool whole_block) {
    brought_[index % width_] = value;
    threads_[index].at_barrier = whole_block;
    suspend(threads_[index], &site);
    if (abandoning_) throw Abandoned{};
    return std::span(met_).first(width_);
  }

 private:
  struct Thread {
    context::fiber fiber, scheduler;
    Stack stack;
    const Site* site = nullptr;  // where it waits; null once it has returned
    bool at_barrier = false;
  };

  void run_warp(int first) {
    do {
      for (int i = 0; i < width_; ++i) resume(threads_[first + (backwards_ ? width_ - 1 - i : i)]);
      require_one_site(first, width_);
      met_ = brought_;
    } while (threads_[first].site != nullptr && !threads_[first].at_barrier);
  }

  void start_thread() {
    context::protected_fixedsize_stack allocator(256 << 10);
    const context::stack_context stack = allocator.allocate();
    const auto index = static_cast<int>(threads_.size());
    Thread& thread = threads_.emplace_back();
    thread.stack = {static_cast<char*>(stack.sp) - stack.size, stack.size};
    thread.fiber = {
        std::allocator_arg, context::preallocated(stack.sp, stack.size, stack), allocator,
        [this, index](context::fiber&& scheduler) { return serve(index, std::move(scheduler)); }};
  }

  context::fiber serve(int index, context::fiber&& scheduler) {
    Thread& thread = threads_[index];
    home_ = arrive(nullptr);
    thread.scheduler = std::move(scheduler);
    while (body_ != nullptr) {
      try {
        (*body_)(index);
      } catch (const Abandoned&) {  // require_one_site says why
      }
      suspend(thread, nullptr);
    }
    return std::move(thread.scheduler);
  }

  void resume(Thread& thread) {
    void* saved = nullptr;
    leave_for(thread.stack, &saved);
    thread.fiber = std::move(thread.fiber).resume();
    if (!thread.fiber) {
      // Boost has left the thread's stack and freed it, without a word to the sanitizer.
      leave_for(home_, nullptr);
      if (__asan_unpoison_memory_region) {
        __asan_unpoison_memory_region(thread.stack.bottom, thread.stack.size);
      }
    }
    arrive(saved);
  }

  void suspend(Thread& thread, const Site* site) {
    void* saved = nullptr;
    thread.site = site;
    leave_for(home_, &saved);
    thread.scheduler = std::move(thread.scheduler).resume();
    home_ = arrive(saved);
  }

  static bool same(const Site* a, const Site* b) {
    if (a == nullptr || b == nullptr) return a == b;
    return a->line() == b->line() && a->column() == b->column() && a->file_name() == b->file_name();
  }

  [[nodiscard]] std::string where(int index) const {
    const Site* site = threads_[index].site;
    const std::string name = "thread " + std::to_string(index);
    if (site == nullptr) return name + " has returned";
    return name + " waits at " + site->file_name() + ":" + std::to_string(site->line());
  }

  void require_one_site(int first, int count) {
    for (int index = first + 1; index < first + count; ++index) {
      if (same(threads_[first].site, threads_[index].site)) continue;
      const std::string report = "the threads diverge: " + where(first) + ", but " + where(index);
      abandoning_ = true;
      for (Thread& thread : threads_) {
        if (thread.site != nullptr) resume(thread);
      }
      abandoning_ = false;
      throw std::logic_error(report);
    }
  }

  std::deque<Thread> threads_;  // they never move
  std::array<uint32_t, 32> brought_{}, met_{};
  const std::function<void(int)>* body_ = nullptr;
  Stack home_;
  int width_ = 0;
  bool backwards_ = false;
  bool abandoning_ = false;
};

Threads::Threads() : state_(std::make_unique<State>()) {}
Threads::~Threads() = default;

void Threads::run(int count, int width, const std::function<void(int)>& body) {
  state_->run(count, width, body);
}

std::span<const uint32_t> Threads::meet_warp(int thread, uint32_t value, const Site& site) {
  return state_->meet(thread, value, site, false);
}

void Threads::meet_block(int thread, const Site& site) { state_->meet(thread, 0, site, true); }

}  // namespace moe_router::test
