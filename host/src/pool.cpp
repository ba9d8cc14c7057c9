#include "pool.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <csignal>
#include <memory>

namespace moe_router {
namespace {

using Word = std::atomic<uint32_t>;

// A few times what a sleep and a wake cost: calls in a row find the workers awake, and an engine
// that has moved on soon has its cores back.
constexpr std::chrono::microseconds kSpinTime{100};
// When the system refuses a thread, this many jobs run without it before the next try.
constexpr int kJobsBetweenTries = 1024;
constexpr size_t kCacheLine = 64;

// Bare futexes keep no state in the process, so a forked child inherits none.
void sleep_while_equal(Word& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void wake(Word& word, int threads) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, threads, nullptr, nullptr, 0);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Whether `done` came true within kSpinTime. `between` runs about once a microsecond.
template <class Done>
bool spin_until(Done done, void (*between)()) {
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      relax();
      if (done()) return true;
    }
    between();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// A job offers seats, and a seat's number is the worker index of whoever takes it. The caller
// works too, then withdraws the empty seats and waits only for the workers that sat down.
class Pool {
 public:
  // False if another call has the pool.
  bool try_run(int64_t num_tasks, moer_task_fn run, void* context, uint32_t helpers,
               const CoreSet& cores) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (started_ < helpers) start_workers(helpers, cores);
    job_ = {num_tasks, run, context};
    next_task_.store(0, std::memory_order_relaxed);
    const uint32_t seats = std::min(helpers, started_.load());
    state_ = seats * kSeat;
    rouse(seats, 1);
    work(0);
    wait_for_seated();
    busy_.store(false, std::memory_order_release);
    return true;
  }

  static constexpr uint32_t kMaxHelpers = 0x7FFF;

 private:
  // state_ is: empty seats << 16 | whether the caller sleeps << 15 | seated workers.
  static constexpr uint32_t kSeated = kMaxHelpers;
  static constexpr uint32_t kCallerSleeps = kSeated + 1;
  static constexpr uint32_t kSeat = kCallerSleeps << 1;

  struct Job {
    int64_t num_tasks;
    moer_task_fn run;
    void* context;
  };

  void work(int32_t worker) {
    const Job job = job_;
    int64_t task = 0;
    while ((task = next_task_.fetch_add(1, std::memory_order_relaxed)) < job.num_tasks) {
      job.run(job.context, task, worker);
    }
    state_ &= kSeat - 1;
  }

  void wait_for_seated() {
    if (spin_until([this] { return (state_ & kSeated) == 0; }, relax)) return;
    for (uint32_t state = state_ |= kCallerSleeps; (state & kSeated) != 0; state = state_) {
      sleep_while_equal(state_, state);
    }
  }

  // Waking is slow, so the caller wakes one worker and each worker wakes two more.
  void rouse(uint32_t empty_seats, int most) {
    const uint32_t sleeping = sleeping_;
    if (sleeping == 0 || started_ >= sleeping + empty_seats + (state_ & kSeated)) return;
    ++bell_;
    wake(bell_, std::min(most, static_cast<int>(empty_seats)));
  }

  // The seat's number, or 0 if there is none.
  uint32_t take_seat() {
    uint32_t state = state_;
    while (state >= kSeat && !state_.compare_exchange_weak(state, state - kSeat + 1)) {
    }
    return state / kSeat;
  }

  void wait_for_job() {
    const auto offered = [this] { return state_ >= kSeat; };
    // Yielding keeps an idle worker out of the way of a thread that shares its core.
    if (spin_until(offered, [] { sched_yield(); })) return;
    const uint32_t rung = bell_;
    ++sleeping_;
    if (!offered()) sleep_while_equal(bell_, rung);
    --sleeping_;
  }

  [[noreturn]] void serve() {
    for (;; wait_for_job()) {
      const uint32_t seat = take_seat();
      if (seat == 0) continue;
      if (seat > 1) rouse(seat - 1, 2);
      work(static_cast<int32_t>(seat));
      if (--state_ == kCallerSleeps) wake(state_, 1);
    }
  }

  static void* worker_main(void* pool) {
    std::fesetenv(FE_DFL_ENV);
    static_cast<Pool*>(pool)->serve();
  }

  // Threads inherit their maker's signal mask. Faults stay open for the engine's crash handler.
  [[gnu::cold]] void start_workers(uint32_t wanted, const CoreSet& cores) {
    if (jobs_until_try_ > 0 && --jobs_until_try_ > 0) return;
    sigset_t blocked;
    sigset_t callers;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    for (pthread_t thread{}; started_ < wanted; ++started_) {
      if (pthread_create(&thread, nullptr, worker_main, this) != 0) {
        jobs_until_try_ = kJobsBetweenTries;
        break;
      }
      cores.apply_to(thread);
      pthread_setname_np(thread, "moe-router");
      pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &callers, nullptr);
  }

  alignas(kCacheLine) std::atomic<bool> busy_{false};
  int jobs_until_try_ = 0;
  alignas(kCacheLine) Word state_{0};
  Job job_{};
  Word started_{0};
  Word sleeping_{0};
  Word bell_{0};
  alignas(kCacheLine) std::atomic<int64_t> next_task_{0};
};

// It has no destructor, so workers may outlive main.
constinit Pool process_pool;

// A forked child has none of the workers, whatever they were doing, and starts its own.
const bool kSurvivesFork =
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&process_pool); }) == 0;

}  // namespace

PoolShare::PoolShare(std::optional<int> threads) : pool_{sizeof(pool_), this, parallel_for, 1} {
  if (threads == 1 || !kSurvivesFork) return;
  cores_ = CoreSet::of_process();
  if (!threads) {
    threads = std::min(cores_.count(), cgroup_core_limit().value_or(cores_.count()));
  } else if (*threads > cores_.count()) {
    cores_.add(CoreSet::at_load());  // the process's only thread may have been pinned since
  }
  pool_.num_workers = std::clamp<int64_t>(*threads, 1, Pool::kMaxHelpers + 1);
}

void PoolShare::parallel_for(void* share, int64_t num_tasks, moer_task_fn run, void* task_context) {
  const auto& self = *static_cast<const PoolShare*>(share);
  const auto helpers = static_cast<uint32_t>(std::min(self.threads(), num_tasks) - 1);
  if (num_tasks > 1 && process_pool.try_run(num_tasks, run, task_context, helpers, self.cores_)) {
    return;
  }
  for (int64_t task = 0; task < num_tasks; ++task) run(task_context, task, 0);
}

}  // namespace moe_router
