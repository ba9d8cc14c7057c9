// Times selection beside its peers, and prints one line of JSON per measurement.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <map>
#include <sstream>
#include <thread>

#include "baseline.hpp"
#include "caller.hpp"
#include "driver/timing.hpp"
#include "inputs.hpp"
#include "text/json.hpp"

namespace moe_router::bench {
namespace {

namespace fs = std::filesystem;
using conformance::Contender;
using conformance::Inputs;
using conformance::kPoolRows;
using conformance::repeating;

constexpr const char* kUsage =
    "usage: bench_selection SUITE TOKENS,... CONFIG...\n"
    "SUITE is bf16 or f32 (beside the baseline and the floors), hard, serving or threads\n";

struct Job {
  std::string suite;
  fs::path config;
  moer_routing routing;
  int64_t tokens;
};

void measure(const Job& job, const Caller& ours, const std::map<std::string, Contender>& named) {
  std::vector<Contender> contenders;
  contenders.reserve(named.size());
  for (const auto& entry : named) contenders.push_back(entry.second);
  const std::vector<conformance::Timing> timings = conformance::time_in_turns(contenders);
  Json microseconds = Json::object();
  auto timing = timings.begin();
  for (const auto& entry : named) microseconds[entry.first] = timing++->microseconds;
  fmt::print("{}\n", json_text({{"suite", job.suite},
                                {"model", job.config.stem().string()},
                                {"tokens", job.tokens},
                                {"isa", ours.router().backend_info().isa},
                                {"microseconds", microseconds}}));
  std::fflush(stdout);
}

// Ties and the baseline's rounding may swap experts, so rows are compared by their sorted weights.
void check_agreement(const Job& job, const Inputs& inputs, Baseline& baseline) {
  constexpr int64_t kRows = 1024;
  const int k = job.routing.top_k;
  Caller ours(job.config, inputs, kRows);
  ours();
  const auto* weights = static_cast<const float*>(ours.call().args().weights->data);
  std::vector<float> own(weights, weights + kRows * k);
  std::vector<float> theirs(own.size());
  std::vector<int32_t> ids(own.size());
  baseline.route(inputs["logits"].bytes.data(), inputs["logits"].dtype, kRows, ids.data(),
                 theirs.data());
  const auto near = [](float a, float b) { return std::abs(a - b) <= 1e-4F * std::abs(a); };
  int64_t differing = 0;
  for (int64_t at = 0; at < kRows * k; at += k) {
    std::sort(&own[at], &own[at] + k);
    std::sort(&theirs[at], &theirs[at] + k);
    differing += std::equal(&own[at], &own[at] + k, &theirs[at], near) ? 0 : 1;
  }
  // Tied groups change which experts are on offer, in a few rows of a hundred.
  if (differing > (job.routing.num_expert_group > 1 ? kRows / 20 : kRows / 500)) {
    throw std::runtime_error(fmt::format("{}: the baseline disagrees in {} of {} rows",
                                         job.config.string(), differing, kRows));
  }
}

void time_peers(const Job& job) {
  const Inputs inputs =
      make_inputs(job.routing, job.suite == "f32" ? MOER_F32 : MOER_BF16, Kind::kUsual);
  const moer_dtype dtype = inputs["logits"].dtype;
  Baseline baseline(job.routing, inputs["correction_bias"].numbers());
  check_agreement(job, inputs, baseline);
  Caller ours(job.config, inputs, job.tokens);
  std::vector<int32_t> ids(job.tokens * job.routing.top_k);
  std::vector<float> weights(ids.size());
  conformance::Rotation rotation(ours.call().args(), job.tokens);
  const size_t batch_bytes = inputs["logits"].bytes.size() / kPoolRows * job.tokens;
  const auto next = [&] { return rotation.next().logits->data; };
  measure(job, ours,
          {{"moe-router", repeating(std::ref(ours))},
           {"baseline", repeating([&] {
              baseline.route(next(), dtype, job.tokens, ids.data(), weights.data());
            })},
           {"scoring", repeating([&] { baseline.score(next(), dtype, job.tokens); })},
           {"reading", repeating([&] { read_all(next(), batch_bytes); })}});
}

void time_hard_inputs(const Job& job) {
  const std::array<std::pair<const char*, Kind>, 4> kinds{{{"equal keys", Kind::kEqualKeys},
                                                           {"ascending keys", Kind::kAscendingKeys},
                                                           {"rows of NaN", Kind::kNanRows},
                                                           {"bias near 7", Kind::kCloseBias}}};
  const Inputs usual_inputs = make_inputs(job.routing, MOER_BF16, Kind::kUsual);
  Caller usual(job.config, usual_inputs, job.tokens);
  for (const auto& [name, kind] : kinds) {
    if (kind == Kind::kCloseBias && job.routing.use_correction_bias == 0) continue;
    const Inputs inputs = make_inputs(job.routing, MOER_BF16, kind);
    Caller hard(job.config, inputs, job.tokens);
    measure(job, usual,
            {{"moe-router", repeating(std::ref(usual))}, {name, repeating(std::ref(hard))}});
  }
}

void time_serving(const Job& job) {
  const Inputs inputs = make_inputs(job.routing, MOER_BF16, Kind::kUsual);
  Caller plain(job.config, inputs, job.tokens);
  Caller serving(job.config, inputs, job.tokens, {.serving = true});
  measure(job, plain,
          {{"moe-router", repeating(std::ref(plain))}, {"serving", repeating(std::ref(serving))}});
}

// Two routers that share nothing show what a second thread can give on this machine just now.
void time_threads(const Job& job) {
  const Inputs inputs = make_inputs(job.routing, MOER_BF16, Kind::kUsual);
  Caller one(job.config, inputs, job.tokens);
  Caller other(job.config, inputs, job.tokens);
  Caller pooled(job.config, inputs, job.tokens, {.threads = 2});
  const Contender apart = [&](int64_t calls) {
    const std::jthread second(repeating(std::ref(other)), calls / 2);
    repeating(std::ref(one))(calls - calls / 2);
  };
  measure(job, one,
          {{"moe-router", repeating(std::ref(one))},
           {"threads", repeating(std::ref(pooled))},
           {"apart", apart}});
}

void run(const Job& job) {
  if (job.tokens < 1 || job.tokens > kPoolRows) {
    throw std::runtime_error(fmt::format("TOKENS holds {}, wanted 1 to {}", job.tokens, kPoolRows));
  }
  if (job.suite == "bf16" || job.suite == "f32") return time_peers(job);
  if (job.suite == "hard") return time_hard_inputs(job);
  if (job.suite == "serving") return time_serving(job);
  if (job.suite == "threads") return time_threads(job);
  throw std::runtime_error(kUsage);
}

}  // namespace
}  // namespace moe_router::bench

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error(moe_router::bench::kUsage);
  for (int i = 3; i < argc; ++i) {
    const moer_routing routing = moe_router::Config(argv[i]).routing();
    std::istringstream list(argv[2]);
    for (std::string tokens; std::getline(list, tokens, ',');) {
      moe_router::bench::run({argv[1], argv[i], routing, std::stoll(tokens)});
    }
  }
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
