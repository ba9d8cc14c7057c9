#include <doctest/doctest.h>

#include <limits>

#include "cheap_score_error.hpp"
#include "cpu/select/usable_isas.hpp"
#include "moe_router/kit/floats.hpp"
#include "support/skip.hpp"

namespace moe_router::simd {
namespace {

void check_bounds(Isa isa, FloatRun run) {
  for (const moer_scoring_func scoring_func : {MOER_SCORING_SIGMOID, MOER_SCORING_SQRTSOFTPLUS}) {
    INFO(std::string(name_of(isa)), ", scoring_func ", scoring_func, ", from bits ", run.first);
    CHECK(MOER_FOR_ISA(isa, cheap_score_error)(scoring_func, run) <= 1);
  }
}

TEST_CASE("cheap scores keep their bounds on a sample of all floats, and on the extremes") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Isa isa : usable_isas()) {
    check_bounds(isa, {0, UINT32_MAX, 4099});
    // These runs go on into the NaNs.
    for (const float extreme : {0.0F, -0.0F, kit::kHighest, kit::kLowest, kInfinity, -kInfinity}) {
      check_bounds(isa, {kit::bits_of(extreme), kit::bits_of(extreme) + 2, 1});
    }
  }
}

TEST_CASE("cheap scores keep their bounds on every float") {
  const Isa isa = usable_isas().back();
  if (isa < Isa::kAvx2) {
    test::skip("the cheap scores on every float", "this CPU has no fused multiply-add");
    return;
  }
  check_bounds(isa, {0, UINT32_MAX, 1});
}

}  // namespace
}  // namespace moe_router::simd
