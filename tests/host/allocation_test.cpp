// This program replaces the allocator, to count allocations and to make them fail.
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <utility>

#include "cases/generate.hpp"
#include "host/fixture.hpp"
#include "host/stage.hpp"

namespace {

std::atomic<int64_t> allocations = 0;
// `new` fails when this counts down through 0.
int64_t news_until_failure = -1;

void* allocate(size_t size, size_t alignment) {
  ++allocations;
  void* memory = nullptr;
  if (news_until_failure >= 0 && news_until_failure-- == 0) return nullptr;
  return posix_memalign(&memory, std::max(alignment, sizeof(void*)), size) == 0 ? memory : nullptr;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

}  // namespace

#pragma GCC visibility push(default)
using std::align_val_t, std::nothrow_t;
constexpr size_t kUsual = alignof(std::max_align_t);
void* operator new(size_t size) { return or_throw(allocate(size, kUsual)); }
void* operator new(size_t size, const nothrow_t&) noexcept { return allocate(size, kUsual); }
void* operator new(size_t size, align_val_t to) { return or_throw(allocate(size, size_t(to))); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, align_val_t) noexcept { std::free(memory); }

#ifndef MOER_SANITIZED  // a sanitizer owns malloc
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_memalign(size_t, size_t);
void* malloc(size_t size) { return ++allocations, __libc_malloc(size); }
void* calloc(size_t nmemb, size_t size) { return ++allocations, __libc_calloc(nmemb, size); }
void* aligned_alloc(size_t alignment, size_t size) {
  return ++allocations, __libc_memalign(alignment, size);
}
int posix_memalign(void** memptr, size_t alignment, size_t size) {
  return (*memptr = aligned_alloc(alignment, size)) != nullptr ? 0 : ENOMEM;
}
}
#endif
#pragma GCC visibility pop

using namespace moe_router;
using namespace moe_router::test;

namespace {

int64_t allocations_in(const std::function<void()>& action) {
  const int64_t before = allocations;
  action();
  return allocations - before;
}

// Fails the call's first allocation, then its second, and so on until it needs no more.
void fail_each_allocation(const std::function<moer_status()>& call) {
  for (int64_t index = 0;; ++index) {
    news_until_failure = index;
    const moer_status status = call();
    const bool failed = std::exchange(news_until_failure, -1) < 0;
    // Streams and some algorithms do without the memory that they asked for.
    CHECK_MESSAGE((status == MOER_OK || (failed && status == MOER_OUT_OF_MEMORY)), "allocation ",
                  index, " gave status ", status);
    if (index == 0) CHECK(status == MOER_OUT_OF_MEMORY);
    if (!failed) return;
  }
}

}  // namespace

TEST_CASE("route allocates nothing") {
  // Starting a thread takes memory in the C library, once in a process.
  Batch(router_with("threads: 2"), kManyTokens).route();
  for (const std::string threads : {"1", "2"}) {
    const Router router = router_with("threads: " + threads);
    const Gate gate = make_gate(router);
    for (const int tokens : {0, 1, 100, kManyTokens}) {
      for (const Gate* with : {static_cast<const Gate*>(nullptr), &gate}) {
        Batch batch(router, tokens, with);
        const std::function<void()> route = [&] { batch.route(); };
        CHECK(allocations_in(route) == 0);
        batch.args.logical_to_physical = batch.add(MOER_I32, kExperts, 2);
        batch.args.replica_count = batch.add(MOER_I32, kExperts);
        batch.args.padding_mask = batch.add(MOER_BOOL, tokens);
        batch.args.packed = batch.add(MOER_I32, tokens, kTopK);
        batch.args.expert_load = batch.add(MOER_I32, kExperts);
        CHECK(allocations_in(route) == 0);
        batch.args.struct_size = offsetof(moer_route_args, stream);
        CHECK(allocations_in(route) == 0);
      }
    }
    // The count does see into the host.
    CHECK(allocations_in([&] { (void)config_with().describe(); }) > 0);
  }
}

TEST_CASE("plan, permute and combine allocate nothing") {
  Batch(router_with("threads: 2"), kManyTokens).route();
  for (const std::string threads : {"1", "2"}) {
    const Router router = router_with("threads: " + threads);
    for (const int tokens : {0, 1, 10 * kManyTokens}) {
      const Stage stage(router, tokens, 16);
      CHECK(allocations_in([&] { stage.run(); }) == 0);
    }
  }
}

TEST_CASE("experts allocate nothing, in any format") {
  Batch(router_with("threads: 2"), kManyTokens).route();
  const Router router = router_with("threads: 2");
  const conformance::Target target = conformance::host_target(router);
  for (uint64_t seed = 1; seed <= 40; ++seed) {
    const conformance::CallOf call(
        conformance::draw_case<moer_experts_args>(seed, {.max_logits = 20000}), target);
    CHECK(allocations_in([&] { call.run(); }) == 0);
  }
}

TEST_CASE("a failed allocation is an error status, wherever it happens") {
  const Config config = config_with("backend: [absent, cpu_generic]");
  moer_config* parsed = nullptr;
  fail_each_allocation([&] {
    moer_config_destroy(std::exchange(parsed, nullptr));
    return moer_config_create(&parsed, nullptr);
  });
  fail_each_allocation([&] { return moer_config_set(parsed, "uses", "[packed]", nullptr); });
  moer_config_destroy(parsed);

  // With AMX this loads oneDNN, whose static constructors no caller can catch an exception from.
  const Router loaded(config_with());
  for (const Config& each : {config_with(), config_with("backend: [absent, cpu_generic]")}) {
    fail_each_allocation([&] {
      moer_router* router = nullptr;
      const moer_status status = moer_router_create(each.get(), nullptr, &router, nullptr);
      moer_router_destroy(router);
      return status;
    });
  }
  fail_each_allocation([&] {
    char* json = nullptr;
    const moer_status status = moer_list_backends(config.get(), 0, &json, nullptr);
    moer_text_destroy(json);
    return status;
  });

  const Router router(config);
  const std::vector<float> zeros(kExperts * kHidden);
  const moer_tensor weight = matrix(zeros.data(), MOER_F32, kExperts, kHidden);
  const moer_gate_args args{sizeof(args), &weight, nullptr, nullptr};
  fail_each_allocation([&] {
    moer_gate* gate = nullptr;
    const moer_status status = moer_gate_prepare(router.get(), &args, &gate, nullptr);
    moer_gate_destroy(gate);
    return status;
  });
}
