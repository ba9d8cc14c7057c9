// Build with -DMOER_SANITIZE=thread for these to find races as well as wrong answers.
#include <numeric>
#include <thread>

#include "host/fixture.hpp"
#include "host/tasks.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

}  // namespace

TEST_CASE("threads share routers and gates while others are made and destroyed") {
  const Router router = router_with("threads: 3");
  const Gate gate = make_gate(router);
  constexpr int kTokens = 2048;
  const std::vector<int32_t> from_logits = Batch(router_with("threads: 1"), kTokens).route();
  const std::vector<int32_t> from_gate = Batch(router, kTokens, &gate).route();
  std::vector<int32_t> load(kExperts);
  const moer_tensor shared_load = vector(load.data(), MOER_I32, kExperts);

  constexpr int kRounds = 12;
  in_threads(6, [&](int thread) {
    const bool gated = thread % 2 == 1;
    for (int round = 0; round < kRounds; ++round) {
      if (thread < 4) {
        Batch batch(router, kTokens, gated ? &gate : nullptr);
        batch.args.expert_load = &shared_load;
        CHECK(batch.route() == (gated ? from_gate : from_logits));
      } else {
        const Router own = router_with("threads: " + std::to_string(1 + round % 4));
        const Gate own_gate = make_gate(own);
        CHECK(Batch(own, kTokens, gated ? &own_gate : nullptr).route() ==
              (gated ? from_gate : from_logits));
      }
    }
  });
  CHECK(std::accumulate(load.begin(), load.end(), 0) == 4 * kRounds * kTokens * kTopK);
}

TEST_CASE("each task runs once, and no two at a time share a worker index") {
  in_threads(3, [](int thread) {
    const PoolShare share(2 + 2 * thread);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(job % 17);
      std::vector<int> by_worker(share.threads());  // plain ints, so that a race shows
      run_tasks(share, std::ssize(runs), [&](int64_t task, int32_t worker) {
        const int before = by_worker.at(worker);
        if (job % 8 == 0) std::this_thread::yield();
        by_worker.at(worker) = before + 1;
        ++runs.at(task);
      });
      CHECK(std::ranges::count(runs, 1) == std::ssize(runs));
      CHECK(std::accumulate(by_worker.begin(), by_worker.end(), 0) == std::ssize(runs));
      if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
}
