#include "openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <fstream>
#include <sstream>
#include <string>

namespace moe_router::python {
namespace {

using Clock = std::chrono::steady_clock;

// A team's barrier waits for every thread, and on a busy machine for one that is not even running:
// a time slice of some milliseconds. After a call that took longer than it would have alone, such
// calls run alone for this many times the loss, which holds the losses to a few percent. Time
// without losses is credited, up to the longest pause, so that one hiccup causes none.
constexpr int kPauseFactor = 32;
constexpr Clock::duration kLongestPause = std::chrono::seconds(1);
constexpr Clock::duration kWakeUp = std::chrono::microseconds(200);

struct Pause {
  Clock::time_point until;
  Clock::duration below_cost;  // a longer call may still gain more than it waits
};
thread_local Pause paused;

struct Job {
  int64_t workers;
  int64_t num_tasks;
  moer_task_fn run;
  void* task_context;
  std::atomic<int32_t> next_worker{0};
  std::atomic<int64_t> next_task{0};
  std::atomic<Clock::rep> worked{0};
};

Clock::duration cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void work(void* data) {
  Job& job = *static_cast<Job*>(data);
  const int32_t worker = job.next_worker++;
  if (worker >= job.workers) return;
  const Clock::time_point start = Clock::now();
  const Clock::duration cpu_start = cpu_time();
  for (int64_t task = job.next_task++; task < job.num_tasks; task = job.next_task++) {
    job.run(job.task_context, task, worker);
  }
  // Without the time that it waited for a core. In some sandboxes the CPU clock moves only in
  // ticks.
  const Clock::duration cpu = cpu_time() - cpu_start;
  const Clock::duration wall = Clock::now() - start;
  job.worked += (cpu.count() > 0 ? std::min(cpu, wall) : wall).count();
}

void parallel_for(void* context, int64_t num_tasks, moer_task_fn run, void* task_context) {
  Team& team = *static_cast<Team*>(context);
  if (team.workers == 1 || num_tasks <= 1 || team.lost > std::max(team.cost, kWakeUp)) {
    for (int64_t task = 0; task < num_tasks; ++task) run(task_context, task, 0);
    return;
  }
  Job job{team.workers, num_tasks, run, task_context};
  const Clock::time_point start = Clock::now();
  // The whole team, as torch asks for it: a smaller one makes libgomp end threads, and the ones
  // that it starts later have lost the engine's pinning.
  team.runtime.parallel(work, &job, 0, 0);
  // Over the whole call, so that its next job can make up for this one.
  team.lost += Clock::now() - start - Clock::duration(job.worked);
}

// The kernel's own record, which also covers a fork from before this module was loaded.
bool forked_without_exec() {
  constexpr unsigned kForkNoExec = 0x40;  // PF_FORKNOEXEC
  constexpr int kFieldsBeforeFlags = 6;   // after the command's name; see proc_pid_stat(5)
  std::string stat;
  std::getline(std::ifstream("/proc/self/stat"), stat, '\0');
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> stat;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
}

bool forked = forked_without_exec();
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

template <class Function>
void find_function(void* library, const char* name, Function*& function) {
  void* own = dlsym(library, name);
  if (own == nullptr) return;
  // The loader binds the library to a preloaded runtime first, and engines do preload Intel's.
  void* global = dlsym(RTLD_DEFAULT, name);
  function = reinterpret_cast<Function*>(global != nullptr ? global : own);
}

}  // namespace

OpenMp find_openmp(const char* library) {
  OpenMp runtime;
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return runtime;
  find_function(handle, "GOMP_parallel", runtime.parallel);
  find_function(handle, "omp_set_num_threads", runtime.set_num_threads);
  dlclose(handle);
  return runtime;
}

bool is_forked_thread() { return forked && gettid() == getpid(); }

moer_thread_pool Team::pool() {
  if (runtime.parallel == nullptr ||
      (workers > 1 && cost < paused.below_cost && Clock::now() < paused.until)) {
    workers = 1;
  }
  return {sizeof(moer_thread_pool), this, parallel_for, workers};
}

void Team::finish() const {
  if (lost > kWakeUp) {
    const Clock::time_point now = Clock::now(), paid = std::max(paused.until, now - kLongestPause);
    paused = {std::min(paid + kPauseFactor * lost, now + kLongestPause), 2 * (cost + lost)};
  }
}

WithoutTeam::WithoutTeam(const Team& whole) : whole_(whole) { resize(1); }

WithoutTeam::~WithoutTeam() { resize(whole_.workers); }

void WithoutTeam::resize(int64_t workers) const {
  if (whole_.runtime.set_num_threads == nullptr) return;
  whole_.runtime.set_num_threads(static_cast<int>(workers));
}

}  // namespace moe_router::python
