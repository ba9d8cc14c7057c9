// A backend that serves ABI 1.0 alone is refused every later tensor, operation and setting, whether
// it was built then or rebuilt on today's headers.
#include <map>

#include "host/fixture.hpp"
#include "moe_router/kit/served.hpp"
#include "support/paths.hpp"

using namespace moe_router;
using namespace moe_router::test;

namespace {

constexpr std::array kReleasedBackends{"frozen_0", "frozen_1", "rebuilt"};

Router router_on(const std::string& backend, const std::string& yaml) {
  return Router(
      config_with(yaml).set("backend", backend).add_plugin_dir(build_dir() / "tests/abi"));
}

}  // namespace

TEST_CASE("kAllUses keeps its released meaning") { CHECK(kit::kAllUses == 0xFFF); }

TEST_CASE("a released backend is refused each later setting at create, by name") {
  const std::string shared = "routing: {num_fused_shared_experts: 1, shared_weight_func: ";
  const std::map<std::string, std::string> configs{
      {"exact_gate: true", "exact_gate: true"},
      {"bias_target: logits", "routing: {bias_target: logits, use_correction_bias: true}"},
      {"shared_weight_func: sigmoid", shared + "sigmoid}"},
      {"shared_weight_func: joint", shared + "joint}"},
      {"renormalize_epsilon: 0", "routing: {renormalize_epsilon: 0}"},
      {"scoring_func: sparsemixer",
       "routing: {scoring_func: sparsemixer, top_k: 2, renormalize: false}"}};
  for (const char* backend : kReleasedBackends) {
    for (const std::string& setting : kit::names_of_settings(kit::kKnown.settings)) {
      CAPTURE(setting);
      check_refused([&] { router_on(backend, configs.at(setting)); }, MOER_UNSUPPORTED,
                    {backend, "does not serve " + setting});
    }
  }
}

TEST_CASE("a released backend is refused each later use, at create or in a call") {
  const moer_uses later = kit::kKnown.uses & ~kit::kAllUses;
  const std::string everything = [] {
    std::string names;
    for (const std::string& name : kit::names_of_uses(kit::kKnown.uses)) names += name + ", ";
    return "routing: {use_correction_bias: true}\nuses: [" + names + "]";
  }();
  for (const char* backend : kReleasedBackends) {
    check_refused([&] { router_on(backend, everything); }, MOER_UNSUPPORTED,
                  kit::names_of_uses(later));
    const Router router = router_on(backend, "");
    CHECK((router.serves() & later) == 0);
    Batch batch(router, 2);
    CHECK(batch.route().back() >= 0);
    batch.args.expert_map = batch.add(MOER_I32, kExperts);
    check_refused([&] { batch.route(); }, MOER_UNSUPPORTED, {"does not serve expert_map"});
    CHECK(batch.untouched());
    check_refused([&] { router.plan(sized<moer_plan_args>()); }, MOER_UNSUPPORTED,
                  {"does not serve plan"});
  }
}

TEST_CASE("a later backend in the list serves what a released one can't") {
  const Router router = router_on("[rebuilt, cpu_generic]", "uses: [plan]");
  check_holds(router.describe(), {R"("name":"cpu_generic")", "does not serve plan"});
}
