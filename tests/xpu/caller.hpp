// What an engine does with SYCL, for tests that g++ compiles.
#pragma once

#include <functional>
#include <memory>

#include "moe_router/types.h"

namespace moe_router::test {

// A queue in a context of its own.
class MOER_EXPORT CallersQueue {
 public:
  explicit CallersQueue(bool in_order);
  // Another in-order queue in the context of `first`.
  explicit CallersQueue(const CallersQueue* first);
  ~CallersQueue();

  [[nodiscard]] const moer_stream* stream() const { return &stream_; }

  // Keeps later work from starting while `submit` runs. If that waits for the queue, it gives
  // false.
  bool runs_without_waiting(const std::function<void()>& submit);

  // Records what `submit` queues in a SYCL graph, and gives a function that replays it.
  std::function<void()> record(const std::function<void()>& submit);

 private:
  struct State;
  std::unique_ptr<State> state_;
  moer_stream stream_;
};

}  // namespace moe_router::test
