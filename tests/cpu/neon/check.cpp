// Compares cpu_generic's NEON code with the reference on seeded cases, and checks the
// screen's error bounds there.
#include <iostream>

#include "../select/cheap_score_error.hpp"
#include "cases/generate.hpp"
#include "driver/plugin_target.hpp"

using namespace moe_router::conformance;

int main() try {
  constexpr int kCases = 400, kExpertsCases = 200;
  const moer_plugin& plugin = *moer_get_plugin();
  const BackendOptions neon{{"max_isa", "neon"}};
  const moe_router::kit::Served served = probe_backend(plugin, {neon});
  int failed = 0;
  for (int seed = 1; seed <= kCases; ++seed) {
    const Case test =
        make_case(seed, {.uses = served.uses, .max_logits = 20000, .settings = served.settings});
    const Verdict verdict = check(test, plugin_target(plugin, test, neon));
    if (verdict.level == Level::kIdentical) continue;
    std::cout << "seed " << seed << ": " << test.describe() << "\n  " << verdict.difference << '\n';
    ++failed;
  }
  for (int seed = 1; seed <= kExpertsCases; ++seed) {
    const ExpertsCase test = draw_case<moer_experts_args>(seed, {.max_logits = 100000});
    const Verdict verdict = check(test, plugin_target(plugin, test, neon));
    if (verdict.level == Level::kIdentical) continue;
    std::cout << test.describe() << "\n  " << verdict.difference << '\n';
    ++failed;
  }
  std::cout << "neon: " << kCases + kExpertsCases - failed << " passed, " << failed << " failed\n";

  using namespace moe_router::simd;
  for (const moer_scoring_func scoring_func : {MOER_SCORING_SIGMOID, MOER_SCORING_SQRTSOFTPLUS}) {
    const float share =
        MOER_FOR_ISA(Isa::kNeon, cheap_score_error)(scoring_func, {0, UINT32_MAX, 8191});
    std::cout << "neon: a cheap score's error reaches " << share << " of its bound\n";
    failed += share <= 1 ? 0 : 1;
  }
  return failed == 0 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
