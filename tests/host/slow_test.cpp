// Tests outside the quick suite.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <iostream>

#include "host/fixture.hpp"
#include "moe_router/kit/floats.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

struct Footprint {
  int64_t heap = 0;
  int64_t resident = 0;
  int64_t files = 0;
  size_t threads = 0;
};

Footprint footprint() {
  const struct mallinfo2 heap = mallinfo2();
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return {static_cast<int64_t>(heap.uordblks + heap.hblkhd), resident * getpagesize(),
          std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}),
          pool_threads().size()};
}

// Runs a twentieth as many steps first, to fill the allocator's caches.
void check_flat(const std::string& what, int steps, const std::function<void(int)>& step) {
  for (int i = 0; i < steps / 20; ++i) step(i);
  const Footprint before = footprint();
  for (int i = 0; i < steps; ++i) step(i);
  const Footprint after = footprint();
  std::cout << what << ": the heap grew by " << after.heap - before.heap
            << " bytes and resident memory by " << after.resident - before.resident << "\n";
  // The smallest leak in each of ten thousand steps would be 320,000 bytes.
  CHECK(after.heap - before.heap < 65536);
  CHECK(after.resident - before.resident < 1 << 20);
  CHECK(after.files == before.files);
  CHECK(after.threads == before.threads);
}

}  // namespace

TEST_CASE("memory stays flat over ten million calls and ten thousand routers") {
#ifdef MOER_SANITIZED
  return skip("the soak", "a sanitizer holds on to freed memory");
#endif
  const Router router(config_with("threads: 2"));
  const Gate gate = make_gate(router);
  const Batch one(router, 1);
  const Batch gated(router, 4, &gate);
  const Batch many(router, kManyTokens);
  Batch wrong(router, 1);
  wrong.ids.dtype = MOER_F32;
  check_flat("10,000,000 calls", 10000000, [&](int i) {
    router.route(i % 1000 == 0 ? many.args : i % 10 == 0 ? gated.args : one.args);
    if (i % 500 == 0) REQUIRE(moer_route(router.get(), &wrong.args, nullptr) != MOER_OK);
  });
  check_flat("10,000 routers", 10000, [](int i) {
    const Router own(config_with(i % 2 == 0 ? "" : "backend: [absent, cpu_generic]"));
    const Gate own_gate = make_gate(own);
    Batch(own, i % 100 == 0 ? kManyTokens : 2, &own_gate).route();
  });
}

TEST_CASE("one call routes more than 2^31 logits") {
  constexpr int64_t kWide = 4096;
  constexpr int64_t kTokens = (int64_t{1} << 20) + 1000;  // past 2^32 logits too
  constexpr size_t kBytes = kTokens * kWide * sizeof(uint16_t);
  // Pages that are only read cost no memory. Their zeros tie, so expert 0 wins those rows.
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  madvise(memory, kBytes, MADV_NOHUGEPAGE);
  const auto winner = [](int64_t row) { return row % 97 == 0 ? 1 + row % (kWide - 1) : 0; };
  for (int64_t row = 0; row < kTokens; row += 97) {
    static_cast<uint16_t*>(memory)[row * kWide + winner(row)] = kit::to_bf16(2.0F);
  }

  for (const std::string threads : {"1", "2"}) {
    const Router router(config_with(
        "routing: {num_experts: 4096, top_k: 1, renormalize: false}\nthreads: " + threads));
    Batch batch(router, kManyTokens * 3);  // for its workspace, which must serve any T
    std::vector<float> weights(kTokens);
    std::vector<int32_t> ids(kTokens, -1);
    batch.source = matrix(memory, MOER_BF16, kTokens, kWide);
    batch.weights = matrix(weights.data(), MOER_F32, kTokens, 1);
    batch.ids = matrix(ids.data(), MOER_I32, kTokens, 1);
    batch.route();
    int64_t wrong = 0;
    for (int64_t row = 0; row < kTokens; ++row) {
      const double weight = winner(row) == 0 ? 0.5 : 1 / (1 + std::exp(-2.0));
      wrong += ids[row] == winner(row) && std::abs(weights[row] - weight) < 1e-6 ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
  munmap(memory, kBytes);
}
