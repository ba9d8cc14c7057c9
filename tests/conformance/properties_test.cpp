// cpu_generic against the reference, by ==, on each instruction set and at 1 and 2 threads.
// MOER_TEST_CASES and MOER_TEST_SEED choose the cases, and MOER_TEST_ISA one instruction set.
#include <doctest/doctest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>

#include "cases/generate.hpp"
#include "suite/host_target.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

std::string from_environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

Router router_for(const moer_routing& routing, const std::string& isa, int threads) {
  return Router(Config(routing)
                    .set("backend", "cpu_generic")
                    .set("backend_options.max_isa", isa)
                    .set("threads", std::to_string(threads)));
}

std::vector<std::string> instruction_sets() {
#if defined(__x86_64__)
  const std::string built = "scalar sse4 avx2 avx512";
#elif defined(__aarch64__)
  const std::string built = "scalar neon";
#else
  const std::string built = "scalar";
#endif
  std::vector<std::string> present;
  for (const std::string isa : {"scalar", "sse4", "avx2", "avx512", "neon"}) {
    if (from_environment("MOER_TEST_ISA", isa.c_str()) != isa) continue;
    if (built.find(isa) != std::string::npos &&
        router_for(settings_of(1), isa, 1).backend_info().isa == isa) {
      present.push_back(isa);
    } else {
      test::skip("cpu_generic's property tests on " + isa, "this CPU lacks it");
    }
  }
  return present;
}

// Says which case touched a guard page, which doctest's handler would not.
std::string running;
void report_crash(int signal) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, running.data(), running.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

TEST_CASE("cpu_generic gives the reference's bits on each instruction set, at 1 and 2 threads") {
  const uint64_t first = std::stoull(from_environment("MOER_TEST_SEED", "1"));
  const uint64_t count = std::stoull(from_environment("MOER_TEST_CASES", "600"));
  const std::vector<std::string> sets = instruction_sets();
  REQUIRE(!sets.empty());
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) std::signal(signal, report_crash);

  int failures = 0;
  for (uint64_t seed = first; seed < first + count && failures < 5; ++seed) {
    const moer_uses served = router_for(settings_of(seed), sets.front(), 1).uses();
    const Case test = make_case(seed, {.uses = served});
    std::optional<Outputs> accepted;  // spares the reference all but one run
    for (const std::string& isa : sets) {
      for (const int threads : {1, 2}) {
        running = "MOER_TEST_SEED=" + std::to_string(seed) +
                  " MOER_TEST_CASES=1 MOER_TEST_ISA=" + isa + ", threads " +
                  std::to_string(threads) + "\n" + test.describe() + "\n";
        const Router router = router_for(test.routing, isa, threads);
        const Target target = host_target(router);
        const Call call(test, target);
        target.route(call.args());

        const Outputs got = call.outputs();
        std::string fault = call.damage();
        if (fault.empty() && got != accepted) fault = compare(test, got).difference;
        CHECK_MESSAGE(fault.empty(), running << "  " << fault);
        if (fault.empty()) accepted = got;
        failures += fault.empty() ? 0 : 1;
      }
    }
  }
}
