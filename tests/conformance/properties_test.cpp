// cpu_generic against the reference, by ==, on each instruction set and at 1 and 2 threads.
// MOER_TEST_CASES and MOER_TEST_SEED choose the cases, and MOER_TEST_ISA one instruction set.
#include <doctest/doctest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <optional>

#include "cases/dispatch.hpp"
#include "cases/generate.hpp"
#include "suite/host_target.hpp"
#include "support/cpu.hpp"
#include "support/skip.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

constexpr CaseOptions kEverything{.uses = kit::kKnown.uses, .settings = kit::kKnown.settings};

std::string from_environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

Router router_for(const moer_routing& routing, const std::string& isa, int threads,
                  bool exact_gate = false) {
  Config config(routing);
  config.set("backend", "cpu_generic").set("backend_options.max_isa", isa);
  if (exact_gate) config.set("exact_gate", "true");
  return Router(config.set("threads", std::to_string(threads)));
}

// Each with the flag that a CPU needs for it.
const std::vector<std::pair<std::string, std::string>> kVectorSets {
#if defined(__x86_64__)
  {"sse4", "sse4_2"}, {"avx2", "avx2"}, {"avx512", "avx512bw"}
#elif defined(__aarch64__)
  { "neon", "asimd" }
#endif
};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"scalar"};
  for (const auto& [isa, flag] : kVectorSets) {
    if (test::cpu_has(flag)) sets.push_back(isa);
  }
  std::erase_if(sets, [](const std::string& isa) {
    return from_environment("MOER_TEST_ISA", isa.c_str()) != isa;
  });
  return sets;
}

// Says which case touched a guard page, which doctest's handler would not.
std::string running;
void report_crash(int signal) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, running.data(), running.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// Whether each instruction set gives the reference's bits, at 1 and 2 threads.
template <class Args>
bool is_identical_everywhere(const CaseOf<Args>& test, const std::vector<std::string>& sets,
                             const char* word) {
  std::optional<Tensors<Args>> accepted;  // spares the reference all but one run
  for (const std::string& isa : sets) {
    for (const int threads : {1, 2}) {
      running = "MOER_TEST_SEED=" + std::to_string(test.seed) +
                " MOER_TEST_CASES=1 MOER_TEST_ISA=" + isa + " build/tests/test_properties -tc='*" +
                word + "*'\n  at " + std::to_string(threads) + " threads\n" + test.describe() +
                "\n";
      const Router router = router_for(test.routing, isa, threads, test.exact_gate);
      const Target target = host_target(router);
      const CallOf<Args> call(test, target);
      call.run();

      Tensors<Args> got = call.outputs();
      std::string fault = call.damage();
      if (fault.empty() && got != accepted) fault = compare(test, got).difference;
      CHECK_MESSAGE(fault.empty(), running << "  " << fault);
      if (!fault.empty()) return false;
      accepted = std::move(got);
    }
  }
  return true;
}

// `word` picks the calling test out by its name.
template <class Make>
void check_seeds(const char* word, int usual_count, const Make& make) {
  const uint64_t first = std::stoull(from_environment("MOER_TEST_SEED", "1"));
  const uint64_t count =
      std::stoull(from_environment("MOER_TEST_CASES", std::to_string(usual_count).c_str()));
  const std::vector<std::string> sets = instruction_sets();
  REQUIRE(!sets.empty());
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) std::signal(signal, report_crash);
  int failures = 0;
  for (uint64_t seed = first; seed < first + count && failures < 5; ++seed) {
    failures += is_identical_everywhere(make(seed), sets, word) ? 0 : 1;
  }
}

}  // namespace

TEST_CASE("cpu_generic takes each instruction set that it was built for") {
  for (const auto& [isa, flag] : kVectorSets) {
    if (!test::cpu_has(flag)) return test::skip("cpu_generic on " + isa, "this CPU lacks it");
    CHECK(router_for(routing_of(1), isa, 1).backend_info().isa == isa);
  }
}

TEST_CASE("cpu_generic routes as the reference does, on each instruction set and thread count") {
  check_seeds("routes", 600, [](uint64_t seed) { return make_case(seed, kEverything); });
}

TEST_CASE("cpu_generic's gate alone is the reference's") {
  check_seeds("gate alone", 100,
              [](uint64_t seed) { return draw_case<moer_logits_args>(seed, kEverything); });
}

TEST_CASE("cpu_generic plans as the reference does") {
  check_seeds("plans", 400, [](uint64_t seed) {
    return draw_case<moer_plan_args>(seed, {.uses = kit::kKnown.uses});
  });
}

TEST_CASE("cpu_generic permutes as the reference does") {
  check_seeds("permutes", 200,
              [](uint64_t seed) { return draw_case<moer_permute_args>(seed, {}); });
}

TEST_CASE("cpu_generic combines as the reference does") {
  check_seeds("combines", 200,
              [](uint64_t seed) { return draw_case<moer_combine_args>(seed, {}); });
}

TEST_CASE("a plan with a wrong block size or a short buffer is refused, and nothing is written") {
  const Router router = router_for(routing_of(1), "scalar", 1);
  const Target target = host_target(router);
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    const PlanCase test = draw_case<moer_plan_args>(seed, {.max_logits = 5000});
    INFO(test.describe());
    const CallOf call(test, target);
    const moer_plan_args& right = call.args();
    const auto refuses = [&](const moer_plan_args& args, const char* cause) {
      CHECK_THROWS_WITH_AS(router.plan(args), doctest::Contains(cause), Error);
    };
    for (const int64_t block_size : {0, -1, MOER_MAX_BLOCK_SIZE + 1}) {
      moer_plan_args args = right;
      args.block_size = block_size;
      refuses(args, "block_size");
    }
    const int64_t longest = kit::plan_rows(test.tokens() * right.ids->shape[1], right.num_experts,
                                           right.block_size, right.empty_slots)
                                .longest;
    for (const auto& row : kRows<moer_plan_args>) {
      if (!test.out[row] || test.out[row].rows == 0) continue;
      moer_tensor cut = *(right.*row.member);
      if (row.rows == kit::Dim::kRows) cut.shape[0] = longest;
      if (row.rows == kit::Dim::kBlocks) cut.shape[0] = longest / right.block_size;
      if (--cut.shape[0] < 0) continue;
      moer_plan_args args = right;
      args.*row.member = &cut;
      refuses(args, row.name);
    }
    CHECK(call.outputs() == test.out);
    CHECK(call.damage() == "");
  }
}
