// Runs a C++ function through a moer_thread_pool.
#pragma once

#include <functional>

#include "pool.hpp"

namespace moe_router::test {

using Task = std::function<void(int64_t task, int32_t worker)>;

inline void run_tasks(const PoolShare& share, int64_t count, Task body) {
  const moer_task_fn run = [](void* context, int64_t task, int32_t worker) {
    (*static_cast<Task*>(context))(task, worker);
  };
  share.get()->parallel_for(share.get()->context, count, run, &body);
}

}  // namespace moe_router::test
