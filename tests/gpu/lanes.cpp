#include <sanitizer/asan_interface.h>

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpu/stand_in.hpp"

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

// Unwinds a lane that waits for others that will never come.
struct Abandoned {};

}  // namespace

class Lanes::State {
 public:
  State(int width, int scratch_words)
      : scratch(scratch_words), lanes_(width), brought_(width), met_(width) {
    for (int index = 0; index < width; ++index) start(index);
  }

  ~State() {
    body_ = nullptr;
    for (Lane& lane : lanes_) resume(lane);
  }

  void run(const std::function<void(int)>& body) {
    body_ = &body;
    backwards_ = !backwards_;
    std::ranges::fill(scratch, backwards_ ? 0xFFC0DE01U : 0x00000003U);
    do {
      const size_t width = lanes_.size();
      for (size_t i = 0; i < width; ++i) resume(lanes_[backwards_ ? width - 1 - i : i]);
      require_one_site();
      met_ = brought_;
    } while (lanes_[0].site != nullptr);
  }

  std::span<const uint32_t> meet(int index, uint32_t value, const Site& site) {
    brought_[index] = value;
    suspend(lanes_[index], &site);
    if (abandoning_) throw Abandoned{};
    return met_;
  }

  std::vector<uint32_t> scratch;

 private:
  struct Lane {
    context::fiber fiber, scheduler;
    Stack stack;
    const Site* site = nullptr;  // where it waits; null between runs
  };

  void start(int index) {
    context::protected_fixedsize_stack allocator(256 << 10);
    const context::stack_context stack = allocator.allocate();
    Lane& lane = lanes_[index];
    lane.stack = {static_cast<char*>(stack.sp) - stack.size, stack.size};
    lane.fiber = {
        std::allocator_arg, context::preallocated(stack.sp, stack.size, stack), allocator,
        [this, index](context::fiber&& scheduler) { return serve(index, std::move(scheduler)); }};
  }

  context::fiber serve(int index, context::fiber&& scheduler) {
    Lane& lane = lanes_[index];
    home_ = arrive(nullptr);
    lane.scheduler = std::move(scheduler);
    while (body_ != nullptr) {
      try {
        (*body_)(index);
      } catch (const Abandoned&) {  // require_one_site says why
      }
      suspend(lane, nullptr);
    }
    return std::move(lane.scheduler);
  }

  void resume(Lane& lane) {
    void* saved = nullptr;
    leave_for(lane.stack, &saved);
    lane.fiber = std::move(lane.fiber).resume();
    if (!lane.fiber) {
      // Boost has left the lane's stack and freed it, without a word to the sanitizer.
      leave_for(home_, nullptr);
      if (__asan_unpoison_memory_region) {
        __asan_unpoison_memory_region(lane.stack.bottom, lane.stack.size);
      }
    }
    arrive(saved);
  }

  void suspend(Lane& lane, const Site* site) {
    void* saved = nullptr;
    lane.site = site;
    leave_for(home_, &saved);
    lane.scheduler = std::move(lane.scheduler).resume();
    home_ = arrive(saved);
  }

  static bool same(const Site* a, const Site* b) {
    if (a == nullptr || b == nullptr) return a == b;
    return a->line() == b->line() && a->column() == b->column() && a->file_name() == b->file_name();
  }

  [[nodiscard]] std::string where(size_t index) const {
    const Site* site = lanes_[index].site;
    const std::string lane = "lane " + std::to_string(index);
    if (site == nullptr) return lane + " has returned";
    return lane + " waits at " + site->file_name() + ":" + std::to_string(site->line());
  }

  void require_one_site() {
    for (size_t index = 1; index < lanes_.size(); ++index) {
      if (same(lanes_[0].site, lanes_[index].site)) continue;
      const std::string report = "the lanes part: " + where(0) + ", but " + where(index);
      abandoning_ = true;
      for (Lane& lane : lanes_) {
        if (lane.site != nullptr) resume(lane);
      }
      abandoning_ = false;
      throw std::logic_error(report);
    }
  }

  std::vector<Lane> lanes_;
  std::vector<uint32_t> brought_, met_;
  const std::function<void(int)>* body_ = nullptr;
  Stack home_;
  bool backwards_ = false;
  bool abandoning_ = false;
};

Lanes::Lanes(int width, int scratch_words)
    : state_(std::make_unique<State>(width, scratch_words)) {}
Lanes::~Lanes() = default;

void Lanes::run(const std::function<void(int)>& body) { state_->run(body); }

std::span<const uint32_t> Lanes::meet(int lane, uint32_t value, const Site& site) {
  return state_->meet(lane, value, site);
}

uint32_t* Lanes::scratch() const { return state_->scratch.data(); }

}  // namespace moe_router::test
