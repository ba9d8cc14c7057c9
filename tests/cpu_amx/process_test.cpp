// How cpu_amx's oneDNN lives in someone else's process.
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <thread>

#include "cpu_amx/environment.hpp"
#include "support/paths.hpp"
#include "support/refusal.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;
using conformance::Level;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

// oneDNN compiles each `variant` anew.
Case large_case(int64_t variant = 0) { return gate_case({32, 64, 512 + 32 * variant}); }

int64_t thread_count() { return std::distance(fs::directory_iterator("/proc/self/task"), {}); }

// Runs `body` in a forked child, and returns its result, or 128 and the signal that ended it.
// A child that hangs is ended by SIGALRM.
template <class Body>
int in_fork(const Body& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body());
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void limit_address_space(rlim_t spare_bytes) {
  const rlim_t bytes = std::stoull(read_file("/proc/self/statm")) * getpagesize() + spare_bytes;
  const rlimit limit{bytes, bytes};
  if (setrlimit(RLIMIT_AS, &limit) != 0) std::abort();
}

// How often `action` ends in each way, with from none to `most_bytes` of address space left.
template <class Action>
std::map<int, int> outcomes_of(const Action& action, rlim_t most_bytes, int steps) {
  std::map<int, int> outcomes;
  for (int step = 0; step <= steps; ++step) {
    ++outcomes[in_fork([&] {
      limit_address_space(most_bytes / steps * step);
      return kit::guarded(nullptr, action);
    })];
  }
  return outcomes;
}

void prepare(const conformance::Target& target, conformance::Tensor& weight) {
  const moer_tensor view = weight.view(weight.bytes.data());
  target.prepare_gate({sizeof(moer_gate_args), &view, nullptr, nullptr});
}

}  // namespace

TEST_CASE("child: alone" * doctest::skip()) {
  cpu_amx().route(large_case());
  for (const char* name : {"OpenCL", "libcuda", "libsycl", "libze_", "libgomp", "libiomp"}) {
    CHECK_MESSAGE(!is_mapped(name), std::string(name));
  }
  CHECK(thread_count() == 1);
  // An engine that loads oneDNN later is not handed ours.
  CHECK(dlopen("libdnnl.so.3", RTLD_NOW | RTLD_NOLOAD) == nullptr);
  CHECK(dlsym(RTLD_DEFAULT, "dnnl_engine_create") == nullptr);
}
TEST_CASE("oneDNN multiplies with no GPU library, no OpenMP and no thread, and stays private") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  check_holds(run_child("alone", on_amx({kVerbose, "OMP_NUM_THREADS=4"})), "32x512:512x64");
}

TEST_CASE("child: decoy" * doctest::skip()) {
  REQUIRE(dlopen(MOER_DECOY_ONEDNN, RTLD_NOW | RTLD_GLOBAL) != nullptr);
  cpu_amx().route(large_case());
}
TEST_CASE("it never calls an engine's oneDNN or OpenMP") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  check_holds(run_child("decoy", on_amx({kVerbose})), "32x512:512x64");
}

// A oneDNN that is linked in has no file of its own.
#if defined(MOER_PLAIN_ONEDNN)
TEST_CASE("child: plain" * doctest::skip()) {
  REQUIRE(dlopen(MOER_PLAIN_ONEDNN, RTLD_NOW | RTLD_GLOBAL) != nullptr);
  cpu_amx().route(large_case());
  CHECK(is_mapped("libmoednn"));
  CHECK(thread_count() == 1);
}
TEST_CASE("it works beside an engine's copy of the same oneDNN") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  run_child("plain", on_amx({"OMP_NUM_THREADS=4"}));
}

TEST_CASE("child: moved" * doctest::skip()) {
  const TempDir folder;
  fs::copy_file(shipped_plugin("cpu_amx"), folder.path() / "plugin.so");
  const std::string refusal = CpuPlugin(folder.path() / "plugin.so").declines();
  check_holds(refusal, "cannot load oneDNN");
  check_holds(refusal, "onednn/libmoednn.so");
}
TEST_CASE("a plugin without its oneDNN is refused with the missing path") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  run_child("moved", on_amx());
}
#endif

TEST_CASE("child: fork" * doctest::skip()) {
  const conformance::Target target = cpu_amx().target(large_case());
  const conformance::Call call(large_case(), target);
  const std::jthread preparing([&](const std::stop_token& stop) {
    for (int64_t variant = 1; !stop.stop_requested(); ++variant) {
      auto weight = conformance::Tensor::matrix(MOER_BF16, 64, 512 + 32 * (variant % 1000));
      prepare(target, weight);
    }
  });
  // The child uses its parent's gate, and prepares those that the other thread may be at.
  for (int attempt = 0; attempt < 8; ++attempt) {
    CHECK(in_fork([&] {
            call.run();
            bool right = call.judge().level == Level::kIdentical;
            for (int variant = 0; variant <= attempt + 1; ++variant) {
              right = right && check(large_case(variant), target).level == Level::kIdentical;
            }
            return right ? 0 : 1;
          }) == 0);
  }
}
TEST_CASE("a child that is forked during another thread's prepare routes and prepares") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  if (kSanitized) return skip("fork beside a thread", "ASan's allocator is not safe from it");
  run_child("fork", on_amx());
}

TEST_CASE("child: memory" * doctest::skip()) {
  const CpuPlugin plugin = cpu_amx();
  Case test = gate_case({32, 128, 512});
  std::map<int, int> creates = outcomes_of([&] { (void)plugin.target(test); }, 128 << 20, 32);
  CHECK(creates[MOER_OK] > 0);
  CHECK(creates[MOER_OK] + creates[MOER_UNAVAILABLE] + creates[MOER_OUT_OF_MEMORY] == 33);

  const auto backend = conformance::create_backend(plugin.plugin, {}, test.routing, test.uses());
  const conformance::Target target = conformance::backend_target(plugin.plugin, backend, nullptr);
  std::map<int, int> prepares =
      outcomes_of([&] { prepare(target, test.in["gate_weight"]); }, 80 << 20, 80);
  CHECK(prepares[MOER_OK] > 0);
  CHECK(prepares[MOER_OUT_OF_MEMORY] > 0);
  CHECK(prepares[MOER_OK] + prepares[MOER_OUT_OF_MEMORY] == 81);

  const conformance::Call call(test, target);
  CHECK(in_fork([&] {
          limit_address_space(0);
          for (size_t size = 1 << 20; size > 0; size /= 2) {
            for (void* volatile kept = &size; kept != nullptr;) kept = std::malloc(size);
          }
          const moer_tensor& logits = *call.args().logits_out;
          return plugin.plugin.route(backend.get(), &call.args(), nullptr) != MOER_OK ||
                 !(std::abs(*static_cast<float*>(logits.data)) < 100);
        }) == 0);
}
TEST_CASE("short of memory, create and prepare fail with a status, and route goes on") {
  if (!can_run_amx()) return skip("cpu_amx's oneDNN", kNoAmx);
  if (kSanitized) return skip("running out of memory", "ASan ends the process then");
  run_child("memory", on_amx());
}

}  // namespace moe_router::test
