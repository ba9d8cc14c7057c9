// The reference's arithmetic against float64.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "cases/generate.hpp"
#include "judge/compare.hpp"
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

// As a logarithm, so that the ratios of scores too small for a double survive.
double log_score(moer_scoring_func scoring_func, double z) {
  switch (scoring_func) {
    case MOER_SCORING_SOFTMAX: return z;
    case MOER_SCORING_SIGMOID: return std::min(z, 0.0) - std::log1p(std::exp(-std::abs(z)));
    case MOER_SCORING_SQRTSOFTPLUS: return z < -40 ? z / 2 : std::log(sqrtsoftplus(z));
    default: return std::log(std::clamp(z, 0.0, 1e30));
  }
}

// Phi's rule as its model states it. It has no answer where rounding decides the mask.
std::optional<double> true_mixer_weight(double jitter_epsilon, const std::vector<float>& z,
                                        int32_t id, int32_t taken) {
  if (id == taken) return 0;
  const double picked = z[id];
  double sum = 0;
  for (int32_t e = 0; e < std::ssize(z); ++e) {
    const double gap = (picked - z[e]) / std::max<double>(std::abs(z[e]), picked);
    if (gap != 0 && std::abs(gap - 2 * jitter_epsilon) < 1e-6) return std::nullopt;
    if (e != taken && !(gap > 2 * jitter_epsilon)) sum += std::exp(z[e] - picked);
  }
  return 1 / sum;
}

// The k weights before the two scales, and those of joint shared experts.
std::vector<double> true_shares(const moer_routing& routing, const ScoredRow& row,
                                const std::vector<int32_t>& ids) {
  std::vector<double> logs;
  logs.reserve(ids.size() + row.shared.size());
  for (const int32_t id : ids) {
    logs.push_back(id == kEmpty ? -INFINITY : log_score(routing.scoring_func, row.capped[id]));
  }
  if (routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT) {
    for (const float z : row.shared) logs.push_back(log_score(MOER_SCORING_SIGMOID, z));
  }
  const bool softmax = routing.scoring_func == MOER_SCORING_SOFTMAX;
  const bool renormalize = routing.renormalize != 0;
  double shift = 0;
  if (renormalize && (softmax || routing.renormalize_epsilon == 0)) shift = std::ranges::max(logs);
  if (softmax && !renormalize) shift = std::ranges::max(row.capped);
  if (std::isinf(shift)) return std::vector<double>(logs.size());

  double divisor = renormalize ? routing.renormalize_epsilon : softmax ? 0 : 1;
  if (renormalize) {
    for (const double log : logs) divisor += std::exp(log - shift);
  } else if (softmax) {
    for (const float z : row.capped) divisor += std::exp(z - shift);
  }
  for (double& log : logs) log = std::exp(log - shift) / divisor;
  return logs;
}

std::optional<double> true_weight(const Case& test, const ScoredRow& row,
                                  const std::vector<int32_t>& ids,
                                  const std::vector<double>& shares, int slot) {
  const moer_routing& routing = test.routing;
  if (slot >= routing.top_k) {
    switch (routing.shared_weight_func) {
      case MOER_SHARED_WEIGHT_JOINT: return shares[slot] * routing.routed_scaling_factor;
      case MOER_SHARED_WEIGHT_SIGMOID:
        // A score under 1e-36 may be 0, which a huge shared_expert_weight would show.
        if (row.shared[slot - routing.top_k] < -82) return std::nullopt;
        return sigmoid(row.shared[slot - routing.top_k]) * routing.shared_expert_weight;
      default: return routing.shared_expert_weight;
    }
  }
  if (ids[slot] == kEmpty) return 0;
  std::optional<double> share = shares[slot];
  if (routing.scoring_func == MOER_SCORING_SPARSEMIXER) {
    share = true_mixer_weight(routing.jitter_epsilon, row.cleaned, ids[slot],
                              slot == 0 ? kEmpty : ids[0]);
  }
  if (!share) return std::nullopt;
  const double scale = test.in["expert_scale"] ? test.in["expert_scale"].number(ids[slot]) : 1;
  return *share * routing.routed_scaling_factor *
         (std::isnan(scale) ? 0 : std::clamp(scale, -1e4, 1e4));
}

double cleaned(double value) {
  return std::isnan(value) ? kit::kLowest : std::clamp<double>(value, kit::kLowest, kit::kHighest);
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

TEST_CASE("weights stay within 1e-5 relative or 1e-12 absolute of float64, under every rule") {
  constexpr moer_uses kUses =
      MOER_USE_FORCED_IDS | MOER_USE_FORCED_MASK | MOER_USE_EXPERT_SCALE | MOER_USE_BIAS_INDEX;
  int64_t checked = 0;
  int64_t undecided = 0;
  for (uint64_t seed = 1; seed <= 800; ++seed) {
    const Case test =
        make_case(seed, {.uses = kUses, .max_logits = 20000, .settings = kit::kKnown.settings});
    const Tensor weights = reference(test)["weights"];
    std::string fault;
    for (int64_t row = 0; row < test.tokens(); ++row) {
      const ScoredRow scored = score_row(test, test.in["logits"], row);
      const std::vector<int32_t> ids = choose(test, row, scored);
      const std::vector<double> shares = true_shares(test.routing, scored, ids);
      for (int slot = 0; slot < weights.columns; ++slot) {
        const std::optional<double> want = true_weight(test, scored, ids, shares, slot);
        ++(want ? checked : undecided);
        const double got = weights.number(row, slot);
        if (!want || std::abs(got - *want) <= std::max(1e-5 * std::abs(*want), 1e-12)) continue;
        fault = "weights[" + std::to_string(row) + ", " + std::to_string(slot) + "] is " +
                to_text(got) + ", wanted " + to_text(*want);
      }
    }
    CHECK_MESSAGE(fault.empty(), fault << "\n" << test.describe());
  }
  CHECK(checked > 50000);
  CHECK(undecided < checked / 20);
}

TEST_CASE("with the bias on the logits, no expert left out beats a pick in float64") {
  int64_t checked = 0;
  for (uint64_t seed = 1; seed <= 200; ++seed) {
    moer_routing routing = routing_of(seed);
    routing.bias_target = MOER_BIAS_ON_LOGITS;
    routing.use_correction_bias = routing.num_expert_group = routing.topk_group = 1;
    const Case test =
        make_case(seed, {.always = MOER_USE_BIAS_INDEX, .max_logits = 5000, .routing = routing});
    const Tensor ids = reference(test)["ids"];
    const Tensor& bias = test.in["correction_bias"];
    for (int64_t row = 0; row < ids.rows; ++row, ++checked) {
      const int64_t index = test.in["bias_index"].integer(row);
      std::vector<double> keys(routing.num_experts);
      for (int e = 0; e < routing.num_experts; ++e) {
        keys[e] = cleaned(cleaned(test.in["logits"].number(row, e)) +
                          cleaned(bias.number(index >= 0 && index < bias.rows ? index : 0, e)));
      }
      bool in_order = true;
      for (int slot = 0; slot < routing.top_k; ++slot) {
        const double key = std::exchange(keys.at(ids.integer(row, slot)), -INFINITY);
        in_order &= key + 0x1p-23 * std::abs(key) >= std::ranges::max(keys);
      }
      CHECK_MESSAGE(in_order, "row " << row << "\n" << test.describe());
    }
  }
  CHECK(checked > 500);
}

TEST_CASE("the exact gate lies within the bound of any order of summing") {
  for (uint64_t seed = 1; seed <= 60; ++seed) {
    const LogitsCase test = draw_case<moer_logits_args>(seed, {.max_logits = 5000});
    CHECK_MESSAGE(compare(test, reference(test)).level == Level::kIdentical, test.describe());
  }
}
