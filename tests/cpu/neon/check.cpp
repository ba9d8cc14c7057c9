// Compares cpu_generic's NEON code with the reference, by ==, on seeded cases.
#include <iostream>

#include "cases/generate.hpp"
#include "driver/plugin_target.hpp"

using namespace moe_router::conformance;

int main() try {
  constexpr int kCases = 400;
  const moer_plugin& plugin = *moer_get_plugin();
  const BackendOptions neon{{"max_isa", "neon"}};
  const moer_uses served = probe_backend(plugin, {neon}).uses;
  int failed = 0;
  for (int seed = 1; seed <= kCases; ++seed) {
    const Case test = make_case(seed, {.uses = served, .max_logits = 20000});
    const Verdict verdict = check(test, plugin_target(plugin, test, neon));
    if (verdict.level == Level::kIdentical) continue;
    std::cout << "seed " << seed << ": " << test.describe() << "\n  " << verdict.difference << '\n';
    ++failed;
  }
  std::cout << "neon: " << kCases - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
