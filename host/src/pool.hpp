// The host's own threads: one pool per process, which starts them when a call first needs them.
#pragma once

#include <optional>

#include "cores.hpp"
#include "moe_router/types.h"

namespace moe_router {

// One router's use of the process's pool.
class PoolShare {
 public:
  // Without `threads`, it takes the cores that the process may use.
  explicit PoolShare(std::optional<int> threads);
  PoolShare(const PoolShare&) = delete;
  PoolShare& operator=(const PoolShare&) = delete;

  [[nodiscard]] int64_t threads() const { return pool_.num_workers; }
  // NULL for one thread, which is how a backend is told to stay on the calling one.
  [[nodiscard]] const moer_thread_pool* get() const { return threads() > 1 ? &pool_ : nullptr; }

 private:
  static void parallel_for(void* share, int64_t num_tasks, moer_task_fn run, void* task_context);

  moer_thread_pool pool_;
  CoreSet cores_;
};

}  // namespace moe_router
