// The OpenMP runtime that a library has already loaded, as a pool for a backend.
#pragma once

#include <chrono>

#include "moe_router/types.h"

namespace moe_router::python {

struct OpenMp {
  // GOMP_parallel, which LLVM's and Intel's runtimes export too.
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  void (*set_num_threads)(int threads) = nullptr;
};

// The runtime that `library` uses, with NULL functions if it has none. Loads nothing.
OpenMp find_openmp(const char* library);

// Whether this is the thread that a fork left in a child. If it had a team in the parent, libgomp
// waits forever for the team's other threads, and nothing tells us whether it had one.
bool is_forked_thread();

// Up to `workers` threads of the calling thread's OpenMP team, for one call.
struct Team {
  OpenMp runtime;
  int64_t workers = 1;
  std::chrono::nanoseconds cost{};  // the call's on one core, as estimated
  std::chrono::nanoseconds lost{};  // so far, beside one thread; negative for a gain

  // It refers to this object.
  [[nodiscard]] moer_thread_pool pool();
  // After the call. If it lost time, the thread's next calls of about its cost run alone.
  void finish() const;
};

// While this lives, the parallel regions of the calling thread run on it alone.
class WithoutTeam {
 public:
  explicit WithoutTeam(const Team& whole);
  WithoutTeam(const WithoutTeam&) = delete;
  WithoutTeam& operator=(const WithoutTeam&) = delete;
  ~WithoutTeam();

 private:
  void resize(int64_t workers) const;

  Team whole_;
};

}  // namespace moe_router::python
