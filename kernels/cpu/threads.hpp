// Sharing a batch out among the threads that a call lends.
#pragma once

#include <cstddef>

#include "moe_router/kit/batch.hpp"

namespace moe_router::simd {

inline int64_t workers_of(const moer_thread_pool* pool) {
  return pool == nullptr ? 1 : pool->num_workers;
}

// Runs task(index, worker) for each index, on the calling thread if the pool can't help.
template <class Task>
void parallel_for(const moer_thread_pool* pool, int64_t tasks, const Task& task) {
  if (tasks == 1 || workers_of(pool) == 1) {
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  const moer_task_fn run = [](void* context, int64_t index, int32_t worker) {
    (*static_cast<const Task*>(context))(index, worker);
  };
  pool->parallel_for(pool->context, tasks, run, const_cast<Task*>(&task));
}

}  // namespace moe_router::simd
