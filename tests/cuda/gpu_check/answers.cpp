#include <cstdio>

#include "parts.hpp"

namespace moe_router::test {
namespace {

template <class AnyCase>
void require_launches(const Subject& cuda, const Stream& stream, const AnyCase& test, size_t most) {
  const conformance::Target target = cuda.target(test);
  const conformance::CallOf call(test, target);
  const Graph graph = stream.capture([&] { call.run(); });
  if (graph.nodes > most) throw std::runtime_error(std::to_string(graph.nodes) + " graph nodes");
  graph.replay();
  require_identical(call.judge(), test);
}

void check_launches(const Subject& cuda, const Stream& stream) {
  for (int seed = 0; seed < 20; ++seed) {
    const conformance::CaseOptions options{.uses = kEveryUseButTheGate,
                                           .max_logits = 2000,
                                           .tokens = 1 + seed % 5,
                                           .settings = simt::kSelectServes.settings};
    require_launches(cuda, stream, conformance::make_case(seed, options), 1);
  }
  const conformance::CaseOptions images{
      .always = MOER_USE_BIAS_INDEX | MOER_USE_IMAGE_BIAS | MOER_USE_TOKEN_TABLE,
      .routing = settings(256, 6, MOER_SCORING_SQRTSOFTPLUS),
      .tokens = 5};
  for (int seed = 0; seed < 4; ++seed) {
    require_launches(cuda, stream, conformance::make_case(seed, images), 1);
  }
  conformance::PlanCase marlin = even_plan_case(3, 16, 8, 256, 16, MOER_EMPTY_SLOTS_FIRST);
  marlin.out["num_empty_blocks"] = marlin.out["num_padded"];
  require_launches(cuda, stream, marlin, 1);
  require_launches(cuda, stream, exact_gate_case(1, kDeepSeekV3, {2, 600, MOER_BF16, MOER_F32}), 2);
  require_launches(cuda, stream, even_plan_case(1, 128, 8, MOER_MAX_PLAN_EXPERTS, 64), 1);
  require_launches(cuda, stream, even_plan_case(2, 1000, 8, 256, 16), 2);
}

// A launch that starts early must not write before the one before it has ended.
void check_order(const Subject& cuda, const Stream& stream, int64_t tokens) {
  const Case first = plain_case(1, kMiniMaxM2, tokens, MOER_F32);
  const Case last = plain_case(2, kMiniMaxM2, tokens, MOER_BF16);
  const conformance::Target target = cuda.target(last);
  const conformance::Call earlier(first, target);
  const conformance::Call later(last, target);
  moer_route_args same_outputs = earlier.args();
  same_outputs.ids = later.args().ids;
  same_outputs.weights = later.args().weights;
  const auto both = [&] {
    target.route(same_outputs);
    target.route(later.args());
  };
  both();
  require_identical(later.judge(), last);
  const Graph graph = stream.capture(both);
  graph.replay();
  require_identical(later.judge(), last);
}

// Preparing any gate opens cuBLASLt, which then also takes weights that are read in place.
void check_blas_in_place(const Subject& cuda, int64_t hidden_size) {
  const moer_routing routing = settings(61, 4, MOER_SCORING_SOFTMAX);
  const Case prepared = gate_case(0, routing, {1, 8, MOER_BF16, MOER_BF16});
  const conformance::Target target = cuda.target(prepared);
  const conformance::Call opener(prepared, target);
  uint64_t seed = 0;
  for (const moer_dtype hidden : kFloats) {
    for (const moer_dtype weight : kFloats) {
      const Case test = in_place(gate_case(++seed, routing, {45, hidden_size, hidden, weight}));
      require_identical(conformance::check(test, target), test);
    }
  }
}

}  // namespace

int run_checks(const Subject& cuda, const Stream& stream, bool brief) {
  const Recorder record = [&](const auto& submit) { return stream.capture(submit).replay; };
  const int64_t hidden_size = brief ? 64 : 7168;
  const std::pair<const char*, std::function<void()>> checks[] = {
      {"random cases", [&] { check_random(cuda, brief ? 60 : 2000, brief ? 4000 : 300000); }},
      {"every kernel", [&] { check_each_kernel(cuda, 32); }},
      {"the default stream", [&] { check_random(Subject{cuda.plugin}, 20, 4000); }},
      {"the number of launches", [&] { check_launches(cuda, stream); }},
      {"launches keep their order", [&] { check_order(cuda, stream, brief ? 8 : 2048); }},
      {"the gate's types", [&] { check_gate_types(cuda); }},
      {"cuBLASLt on a weight in place", [&] { check_blas_in_place(cuda, hidden_size); }},
      {"the exact gate",
       [&] {
         check_exact_gate(cuda);
         if (brief) return;
         for (const int64_t tokens : {1, 16, 600}) {
           cuda.check(exact_gate_case(1, kDeepSeekV3, {tokens, 7168, MOER_BF16, MOER_BF16}));
         }
       }},
      {"plan, permute and combine",
       [&] {
         check_random_dispatch(cuda, brief ? 15 : 600, brief ? 5000 : 1 << 21);
         check_dispatch_types(cuda);
         check_plan_sizes(cuda);
         if (!brief) cuda.check(even_plan_case(1, 200000, 8, 256, 128));
       }},
      {"graph replay of plan, permute and combine", [&] { check_dispatch_replay(cuda, record); }},
      {"a gate over several parts",
       [&] {
         const moer_routing routing = settings(8, 2, MOER_SCORING_SOFTMAX);
         cuda.check(gate_case(1, routing, {16390, 9, MOER_F32, MOER_F16}));
         if (!brief) cuda.check(gate_case(2, routing, {4100, 7168, MOER_BF16, MOER_BF16}));
       }},
      {"graph replay with new inputs, weights and token counts",
       [&] {
         check_replay(cuda, kDeepSeekV3, {37, hidden_size, MOER_BF16, MOER_BF16}, record);
         check_replay(cuda, kMiniMaxM2, {3, hidden_size, MOER_BF16, MOER_F32}, record);
         check_replay(cuda, kQwen3, {5, hidden_size + 1, MOER_F32, MOER_F16}, record);
       }},
      {"threads share a router", [&] { check_threads(cuda); }},
  };
  int failures = 0;
  for (const auto& [name, check] : checks) {
    try {
      check();
      std::printf("ok      %s\n", name);
    } catch (const std::exception& failure) {
      std::printf("FAILED  %s: %s\n", name, failure.what());
      ++failures;
    }
  }
  std::printf("%d passed, %d failed\n", static_cast<int>(std::size(checks)) - failures, failures);
  return failures;
}

}  // namespace moe_router::test
