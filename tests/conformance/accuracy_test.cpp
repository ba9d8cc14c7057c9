// The reference's arithmetic against float64.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cases/generate.hpp"
#include "moe_router/kit/exact.hpp"
#include "reference/route.hpp"

using namespace moe_router;
using namespace moe_router::conformance;
using kit::Exact;

namespace {

double sigmoid(double z) {
  return z < 0 ? std::exp(z) / (1 + std::exp(z)) : 1 / (1 + std::exp(-z));
}
double sqrtsoftplus(double z) {
  return std::sqrt(std::max(z, 0.0) + std::log1p(std::exp(-std::abs(z))));
}

// The largest error over finite floats of both signs: all of them if MOER_TEST_EVERY_FLOAT is set.
double worst_ulps(float (*ours)(float), double (*truth)(double)) {
  const uint64_t step = std::getenv("MOER_TEST_EVERY_FLOAT") != nullptr ? 1 : 4093;
  double worst = 0;
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += step) {
    const float x = kit::float_of(static_cast<uint32_t>(bits));
    if (!std::isfinite(x)) continue;
    const double want = truth(x);
    const double got = ours(x);
    if (std::abs(want) < 1e-36 && got == 0) continue;
    const double ulp = std::ldexp(1.0, std::max(std::ilogb(want), -126) - 23);
    const double error = std::abs(got - want) / ulp;
    if (!(error <= worst)) worst = std::isnan(error) ? INFINITY : error;
  }
  return worst;
}

// Steps 3 and 7, before the two scales.
std::vector<double> true_weights(const moer_routing& routing, const std::vector<float>& z,
                                 const std::vector<int32_t>& ids) {
  const bool renormalize = routing.renormalize != 0;
  double highest = renormalize ? -INFINITY : *std::max_element(z.begin(), z.end());
  for (const int32_t id : ids) highest = id == kEmpty ? highest : std::max<double>(highest, z[id]);
  double total = 0;
  for (const float logit : z) total += std::exp(logit - highest);

  const auto score = [&](double logit) {
    switch (routing.scoring_func) {
      case MOER_SCORING_SOFTMAX: return std::exp(logit - highest) / (renormalize ? 1 : total);
      case MOER_SCORING_SIGMOID: return sigmoid(logit);
      case MOER_SCORING_SQRTSOFTPLUS: return sqrtsoftplus(logit);
      default: return std::clamp(logit, 0.0, 1e30);
    }
  };
  std::vector<double> weights(ids.size());
  std::transform(ids.begin(), ids.end(), weights.begin(),
                 [&](int32_t id) { return id == kEmpty ? 0 : score(z[id]); });
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= renormalize ? sum + routing.renormalize_epsilon : 1;
  return weights;
}

}  // namespace

TEST_CASE("sigmoid, sqrtsoftplus, exp and tanh stay within 4 ulp of float64") {
  const auto within_four = [](const std::string& name, float (*ours)(float),
                              double (*truth)(double)) {
    const double worst = worst_ulps(ours, truth);
    CHECK_MESSAGE(worst <= 4, name);
  };
  within_four(
      "sigmoid", [](float z) { return Exact::sigmoid(z); }, sigmoid);
  within_four(
      "sqrtsoftplus", [](float z) { return Exact::sqrtsoftplus(z); }, sqrtsoftplus);
  within_four(
      "exp", [](float x) { return Exact::exp(-std::abs(x)); },
      [](double x) { return std::exp(-std::abs(x)); });
  within_four(
      "tanh", [](float x) { return Exact::tanh(x); }, [](double x) { return std::tanh(x); });
}

TEST_CASE("no step of a score underflows or overflows on the way") {
  CHECK(Exact::sqrtsoftplus(-90) / 2.8625186e-20 == doctest::Approx(1));
  CHECK(Exact::sqrtsoftplus(kit::kHighest) / 1.8446743e19 == doctest::Approx(1));
  CHECK(Exact::sigmoid(kit::kLowest) < 1e-36F);
  CHECK(Exact::sigmoid(kit::kHighest) == 1);
  CHECK(Exact::softcap(kit::kLowest, 1e-3F) == -1e-3F);
}

TEST_CASE("weights stay within 1e-5 relative or 1e-12 absolute of float64") {
  int64_t checked = 0;
  for (uint64_t seed = 1; seed <= 500; ++seed) {
    const Case test =
        make_case(seed, {.uses = MOER_USE_FORCED_IDS | MOER_USE_EXPERT_SCALE, .max_logits = 20000});
    const Outputs out = reference(test);
    std::string fault;
    for (int64_t row = 0; row < test.tokens(); ++row) {
      const ScoredRow scored = score_row(test, test.in.logits, row);
      const std::vector<int32_t> ids = choose(test, row, scored);
      const std::vector<double> weights = true_weights(test.routing, scored.capped, ids);
      for (int slot = 0; slot < test.routing.top_k; ++slot, ++checked) {
        const bool scaled = test.in.expert_scale && ids[slot] != kEmpty;
        const double scale = scaled ? test.in.expert_scale.number(ids[slot]) : 1;
        const double want = weights[slot] * test.routing.routed_scaling_factor *
                            (std::isnan(scale) ? 0 : std::clamp(scale, -1e4, 1e4));
        const double got = out.weights.number(row, slot);
        if (std::abs(got - want) <= std::max(1e-5 * std::abs(want), 1e-12)) continue;
        fault = "row " + std::to_string(row) + ": " + to_text(got) + ", wanted " + to_text(want);
      }
    }
    CHECK_MESSAGE(fault.empty(), fault << "\n" << test.describe());
  }
  CHECK(checked > 50000);
}
