// The OpenMP runtime that a library has already loaded, as a pool for a backend.
#pragma once

#include "moe_router/types.h"

namespace moe_router::python {

// GOMP_parallel, which LLVM's and Intel's runtimes export too.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// The runtime that `library` uses, or NULL if it has none. Loads nothing.
OpenMpParallel find_openmp(const char* library);

// Whether this is the thread that a fork left in a child. If it had a team in the parent, libgomp
// waits forever for the team's other threads, and nothing tells us whether it had one.
bool is_forked_thread();

// Up to `workers` threads of the calling thread's OpenMP team.
struct Team {
  OpenMpParallel parallel;
  int64_t workers;

  // It refers to this object.
  [[nodiscard]] moer_thread_pool pool();
};

}  // namespace moe_router::python
