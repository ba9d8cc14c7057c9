// Times selection through the C API, and prints Markdown tables.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <numeric>

#include "baseline.hpp"
#include "cases/typical.hpp"
#include "driver/rotation.hpp"
#include "driver/timing.hpp"
#include "hard_inputs.hpp"
#include "suite/host_target.hpp"

namespace moe_router::bench {
namespace {

using conformance::Case;
using conformance::Contender;
using conformance::repeating;
using conformance::Rotation;
using Models = std::vector<std::filesystem::path>;
using Settings = std::map<std::string, std::string>;

constexpr std::array<int64_t, 3> kBatches{1, 64, 4096};

Config config_of(const std::filesystem::path& model, const Settings& settings) {
  Config config(model);
  for (const auto& [key, value] : settings) config.set(key, value);
  return config;
}

// N(0, 1) logits, and a correction bias of N(0, 0.05) if the model has one.
Case usual_pool(const Config& config, moer_dtype dtype = MOER_BF16) {
  return conformance::typical_case(1, config.routing(), {conformance::kPoolRows, dtype});
}

// A router with its buffers, called as an engine would.
struct Caller {
  Caller(const Config& config, Case pool) : router(config), call(std::move(pool), target) {}

  [[nodiscard]] Contender calls_of(int64_t tokens) const {
    return repeating([this, rotation = std::make_shared<Rotation>(call.args(), tokens)] {
      const moer_route_args& args = rotation->next();
      if (moer_route(router.get(), &args, nullptr) != MOER_OK) router.route(args);  // throws why
    });
  }

  Router router;
  conformance::Target target = conformance::host_target(router);
  conformance::Call call;
};

struct Comparison {
  double microseconds;  // the first contender's
  double ratio;         // the second one's time over that
};

Comparison compare(const Contender& first, const Contender& second) {
  const auto times =
      conformance::time_in_turns({first, second}, {.turns = 21, .turn_microseconds = 1000});
  return {times[0].microseconds, times[1].microseconds / times[0].microseconds};
}

void print_heading(std::string_view title) {
  fmt::print("\n{}:\n\n| | T = {} |\n|---|--:|--:|--:|\n", title, fmt::join(kBatches, " | T = "));
}

void print_row(std::string_view name, const std::function<std::string(int64_t tokens)>& cell) {
  fmt::print("| {} |", name);
  for (const int64_t tokens : kBatches) fmt::print(" {} |", cell(tokens));
  fmt::print("\n");
  std::fflush(stdout);
}

// Ties and the baseline's rounding may swap experts, so rows are compared by their sorted weights.
void check_agreement(const Caller& ours, Baseline& baseline) {
  constexpr int64_t kRows = 1024;
  const moer_route_args& args = ours.call.args();
  const int k = ours.router.routing().top_k;
  ours.call.run();
  const auto* weights = static_cast<const float*>(args.weights->data);
  std::vector<float> own(weights, weights + kRows * k);
  std::vector<float> theirs(own.size());
  std::vector<int32_t> ids(own.size());
  baseline.route(args.logits->data, args.logits->dtype, kRows, ids.data(), theirs.data());
  const auto near = [](float a, float b) { return std::abs(a - b) <= 1e-4F * std::abs(a); };
  int64_t differing = 0;
  for (int64_t at = 0; at < kRows * k; at += k) {
    std::sort(&own[at], &own[at] + k);
    std::sort(&theirs[at], &theirs[at] + k);
    differing += std::equal(&own[at], &own[at] + k, &theirs[at], near) ? 0 : 1;
  }
  // Tied groups change which experts are on offer, in a few rows of a hundred.
  if (differing > (ours.router.routing().num_expert_group > 1 ? kRows / 20 : kRows / 500)) {
    throw std::runtime_error(fmt::format("the baseline disagrees in {} of {} rows of\n{}",
                                         differing, kRows, ours.call.test().describe()));
  }
}

void time_beside_baseline(const Models& models, const Settings& settings, moer_dtype dtype) {
  print_heading(fmt::format("{} logits, and how many times faster that is than the baseline",
                            kit::dtype_row(dtype).name));
  std::map<std::string, std::map<int64_t, std::vector<double>>> logarithms;  // by group and T
  for (const auto& model : models) {
    const Config config = config_of(model, settings);
    const Caller ours(config, usual_pool(config, dtype));
    const moer_routing& routing = ours.router.routing();
    Baseline baseline(routing, ours.call.test().in["correction_bias"].numbers());
    check_agreement(ours, baseline);
    print_row(model.stem().string(), [&](int64_t tokens) {
      std::vector<int32_t> ids(tokens * routing.top_k);
      std::vector<float> weights(ids.size());
      Rotation rotation(ours.call.args(), tokens);
      const Contender theirs = repeating([&] {
        baseline.route(rotation.next().logits->data, dtype, tokens, ids.data(), weights.data());
      });
      const auto [microseconds, ratio] = compare(ours.calls_of(tokens), theirs);
      logarithms["all models"][tokens].push_back(std::log(ratio));
      if (routing.use_correction_bias != 0) {
        logarithms["models with a bias"][tokens].push_back(std::log(ratio));
      }
      return fmt::format("{:.3g} µs ({:.1f}×)", microseconds, ratio);
    });
  }
  for (const auto& group : logarithms) {
    print_row(group.first + ", geometric mean", [&](int64_t tokens) {
      const std::vector<double>& each = group.second.at(tokens);
      const double sum = std::reduce(each.begin(), each.end());
      return fmt::format("{:.1f}×", std::exp(sum / static_cast<double>(each.size())));
    });
  }
}

void time_hard_inputs(const Models& models, const Settings& settings) {
  constexpr int64_t kTokens = 1024;
  fmt::print("\nTime at T = {}, over that for the usual input:\n\n", kTokens);
  fmt::print("| input | median model | worst model |\n|---|--:|--:|\n");
  for (const HardInput& kind : kHardInputs) {
    std::multimap<double, std::string> costs;
    for (const auto& model : models) {
      const Config config = config_of(model, settings);
      if (kind.needs_bias && config.routing().use_correction_bias == 0) continue;
      Case pool = usual_pool(config, kind.dtype);
      const Caller usual(config, pool);
      kind.change(pool.in["logits"], pool.in["correction_bias"]);
      const Caller hard(config, pool);
      costs.emplace(compare(usual.calls_of(kTokens), hard.calls_of(kTokens)).ratio, model.stem());
    }
    if (costs.empty()) continue;
    fmt::print("| {} | {:.1f}× | {:.1f}× ({}) |\n", kind.name,
               std::next(costs.begin(), std::ssize(costs) / 2)->first, costs.rbegin()->first,
               costs.rbegin()->second);
  }
}

// Placement with replicas, a padding mask, a shared expert and load counts.
Caller serving(Config config) {
  // As in DeepSeek's own deployment: 32 redundant experts beside 256.
  constexpr int kExpertsPerReplica = 8;
  const int experts = config.routing().num_experts;
  const int physical = experts + experts / kExpertsPerReplica;
  config.set("routing.num_fused_shared_experts", "1");
  config.set("routing.num_physical_experts", std::to_string(physical));
  Case pool = usual_pool(config);
  Tensor& placement = pool.in["logical_to_physical"] = Tensor::matrix(MOER_I32, experts, 2);
  Tensor& replicas = pool.in["replica_count"] = Tensor::vector(MOER_I32, experts);
  for (int expert = 0, spare = experts; expert < experts; ++expert) {
    const bool copied = expert % kExpertsPerReplica == 0 && spare < physical;
    placement.set_integer(expert, 0, expert);
    placement.set_integer(expert, 1, copied ? spare++ : -1);
    replicas.set_integer(expert, 0, copied ? 2 : 1);
  }
  // No row is padding, since such rows cost less.
  Tensor& mask = pool.in["padding_mask"] = Tensor::vector(MOER_BOOL, pool.tokens());
  mask.bytes.assign(mask.bytes.size(), 0);
  conformance::add_output(pool, "expert_load");
  return {config, pool};
}

void time_serving(const Models& models, const Settings& settings) {
  print_heading(
      "Time with placement, a padding mask, a shared expert and counts, over that without");
  for (const auto& model : models) {
    const Config config = config_of(model, settings);
    const Caller plain(config, usual_pool(config));
    const Caller served = serving(config_of(model, settings));
    print_row(model.stem().string(), [&](int64_t tokens) {
      return fmt::format("{:.1f}×", compare(plain.calls_of(tokens), served.calls_of(tokens)).ratio);
    });
  }
}

int run(int count, char** arguments) {
  Models models;
  Settings settings;
  CLI::App app(
      "Times selection beside std::partial_sort, on hard inputs and with serving features");
  app.add_option("CONFIG", models, "YAML files")->required()->check(CLI::ExistingFile);
  app.add_option("--set", settings, "KEY VALUE, such as backend_options.max_isa avx2")
      ->allow_extra_args(false);
  CLI11_PARSE(app, count, arguments);
  settings.insert({{"backend", "cpu_generic"}, {"threads", "1"}});

  fmt::print("Selection with {} code\n", Router(config_of(models[0], settings)).backend_info().isa);
  for (const moer_dtype dtype : {MOER_BF16, MOER_F32})
    time_beside_baseline(models, settings, dtype);
  time_hard_inputs(models, settings);
  time_serving(models, settings);
  return 0;
}

}  // namespace
}  // namespace moe_router::bench

int main(int count, char** arguments) try {
  return moe_router::bench::run(count, arguments);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "bench_selection: %s\n", failure.what());
  return 1;
}
