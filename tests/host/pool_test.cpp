// The host's pool. Tests that count its threads run in a forked child, which starts with none.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "host/fixture.hpp"
#include "host/tasks.hpp"
#include "support/paths.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

int cores_of(pid_t thread) {
  cpu_set_t cores;
  sched_getaffinity(thread, sizeof(cores), &cores);
  return CPU_COUNT(&cores);
}

void pin_this_thread() {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof(one), &one);
}

// Runs `body` on each of the share's threads at once. It hangs unless all of them take part.
void on_every_thread(const PoolShare& share, const std::function<void(int32_t)>& body) {
  std::atomic<int> arrived = 0;
  run_tasks(share, share.threads(), [&](int64_t, int32_t worker) {
    ++arrived;
    while (arrived < share.threads()) std::this_thread::yield();
    body(worker);
  });
}

void let_workers_sleep() { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }

}  // namespace

TEST_CASE("threads start when a large batch first needs them, and no more than `threads` says") {
  CHECK(in_child([] {
          std::string counts;
          const auto count_after = [&](const char* yaml, int tokens) {
            Batch(router_with(yaml), tokens).route();
            counts += std::to_string(pool_threads().size());
          };
          count_after("threads: 1", kManyTokens);
          count_after("threads: 3", 16);
          count_after("threads: 2", kManyTokens);
          count_after("threads: 3", kManyTokens);
          count_after("threads: 2", kManyTokens);
          return counts;
        }) == "00122");
}

TEST_CASE("sleeping workers all wake for a job, and the caller waits for the slowest") {
  CHECK(in_child([] {
          const PoolShare share(8);
          std::string finished;
          for (int round = 0; round < 3; ++round) {
            std::string workers(8, '-');
            on_every_thread(share, [&](int32_t worker) {
              if (worker != 0) let_workers_sleep();
              workers.at(worker) = static_cast<char>('0' + worker);
            });
            finished += workers;
            let_workers_sleep();
          }
          return finished;
        }) == "012345670123456701234567");
}

TEST_CASE("a caller that finds the pool busy runs its tasks itself") {
  const PoolShare share(2);
  std::atomic<int> inline_tasks = 0;
  run_tasks(share, 4, [&](int64_t, int32_t) {
    run_tasks(share, 5, [&, caller = gettid()](int64_t, int32_t worker) {
      if (worker == 0 && gettid() == caller) ++inline_tasks;
    });
  });
  CHECK(inline_tasks == 20);
}

TEST_CASE("workers block signals, and leave the caller's mask alone") {
  CHECK(in_child([] {
          std::string blocked = "??";
          on_every_thread(PoolShare(2), [&](int32_t worker) {
            sigset_t mask;
            pthread_sigmask(SIG_BLOCK, nullptr, &mask);
            blocked[worker] = sigismember(&mask, SIGINT) != 0 ? 'y' : 'n';
          });
          return blocked;
        }) == "ny");
}

TEST_CASE("a pinned caller neither pins the workers nor lowers the default") {
  const int cores = cores_of(0);
  if (cores < 2) return skip("pinned callers", "this process has one core");
  const auto worker_cores = [](const Router& router) {
    Batch(router, kManyTokens).route();
    return std::to_string(cores_of(pool_threads().at(0)));
  };
  SUBCASE("pinned after the router is created") {
    CHECK(in_child([&] {
            const Router router = router_with("threads: 2");
            pin_this_thread();
            return worker_cores(router);
          }) == std::to_string(cores));
  }
  SUBCASE("pinned before") {
    CHECK(in_child([&] {
            pin_this_thread();
            return worker_cores(router_with("threads: 2"));
          }) == std::to_string(cores));
  }
  SUBCASE("one pinned thread among others") {
    int64_t threads = 0;
    std::thread([&] {
      pin_this_thread();
      threads = PoolShare(std::nullopt).threads();
    }).join();
    CHECK(threads == std::min(cores, cgroup_core_limit().value_or(cores)));
  }
}

TEST_CASE("a process that is held to one core defaults to one thread") {
  check_holds(in_child([] {
                pin_this_thread();
                return std::string(router_with().describe());
              }),
              {R"("threads":1,)"});
}

TEST_CASE("routing goes on when the system refuses a thread") {
  const Router router = router_with("threads: 2");
  Batch batch(router, kManyTokens);
  const std::vector<int32_t> expected = batch.route();
  CHECK(in_child([&] {
          pthread_attr_t impossible;
          pthread_attr_init(&impossible);
          pthread_attr_setstacksize(&impossible, size_t{1} << 60);
          pthread_setattr_default_np(&impossible);
          return batch.route() == expected ? std::to_string(pool_threads().size()) : "differs";
        }) == "0");
}

TEST_CASE("the tightest cgroup quota counts, in either version") {
  TempDir root;
  CHECK_FALSE(cgroup_core_limit(root.path()));
  SUBCASE("version 2") {
    root.write("proc/self/cgroup", "0::/pods/one\n");
    root.write("sys/fs/cgroup/pods/one/cpu.max", "max 100000\n");
    CHECK_FALSE(cgroup_core_limit(root.path()));
    root.write("sys/fs/cgroup/pods/cpu.max", "250000 100000\n");
    CHECK(cgroup_core_limit(root.path()) == 3);
    root.write("sys/fs/cgroup/pods/one/cpu.max", "5000 100000\n");
    CHECK(cgroup_core_limit(root.path()) == 1);
  }
  SUBCASE("version 1, in a container that sees its own group as the top") {
    root.write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n0::/\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CHECK_FALSE(cgroup_core_limit(root.path()));
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
    CHECK(cgroup_core_limit(root.path()) == 4);
  }
}
