#include "openmp.hpp"

#include <dlfcn.h>

#include <atomic>

namespace moe_router::python {
namespace {

struct Job {
  int64_t workers;
  int64_t num_tasks;
  moer_task_fn run;
  void* task_context;
  std::atomic<int32_t> next_worker{0};
  std::atomic<int64_t> next_task{0};
};

void work(void* data) {
  Job& job = *static_cast<Job*>(data);
  const int32_t worker = job.next_worker++;
  if (worker >= job.workers) return;
  for (int64_t task = job.next_task++; task < job.num_tasks; task = job.next_task++) {
    job.run(job.task_context, task, worker);
  }
}

void parallel_for(void* context, int64_t num_tasks, moer_task_fn run, void* task_context) {
  const Team& team = *static_cast<const Team*>(context);
  Job job{team.workers, num_tasks, run, task_context};
  if (team.workers == 1 || num_tasks <= 1) return work(&job);
  // The whole team, as torch asks for it: a smaller one makes libgomp end threads, and the ones
  // that it starts later have lost the engine's pinning.
  team.parallel(work, &job, 0, 0);
}

}  // namespace

OpenMpParallel find_openmp(const char* library) {
  constexpr const char* kSymbol = "GOMP_parallel";
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* own = dlsym(handle, kSymbol);
  dlclose(handle);
  if (own == nullptr) return nullptr;
  // The loader binds the library to a preloaded runtime first, and engines do preload Intel's.
  void* global = dlsym(RTLD_DEFAULT, kSymbol);
  return reinterpret_cast<OpenMpParallel>(global != nullptr ? global : own);
}

moer_thread_pool Team::pool() {
  if (parallel == nullptr) workers = 1;
  return {sizeof(moer_thread_pool), this, parallel_for, workers};
}

}  // namespace moe_router::python
