// Steps 2 to 10 on a CPU, for both CPU backends.
#pragma once

#include "simd/isa.hpp"
#include "simd/plan.hpp"

namespace moe_router::simd {

inline kit::View from_row(kit::View view, int64_t row) {
  view.data = static_cast<std::byte*>(view.data) + row * view.stride * kit::size_of(view.dtype);
  return view;
}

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

class Selector {
 public:
  Selector(const moer_routing& routing, Isa isa);

  // Bytes that one worker needs: a multiple of kScratchAlignment, and aligned to it.
  [[nodiscard]] size_t scratch_size() const { return plan_.scratch_size; }

  // Routes rows `first` to `first + count - 1` on this thread, from rows 0 and up of `logits`.
  // It is quickest on a multiple of 16 rows.
  void select(const kit::Batch& batch, const kit::View& logits, int64_t first, int64_t count,
              std::byte* scratch) const {
    select_rows_(plan_, batch, logits, first, count, scratch);
  }

  // Routes a whole batch from batch.logits, sharing large ones out among the pool's workers.
  void route(const kit::Batch& batch, const moer_thread_pool* pool, void* workspace) const;

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens,
                                             const moer_thread_pool* pool) const {
    const int64_t workers = max_tokens < 2 * min_task_rows_ ? 1 : workers_of(pool);
    return {workers * scratch_size(), kScratchAlignment};
  }

 private:
  Selector(const moer_routing& routing, const Kernel& kernel);

  Plan plan_;
  SelectRows* select_rows_;
  int64_t min_task_rows_;
};

}  // namespace moe_router::simd
