// Times selection beside its peers, and prints one line of JSON per measurement.
#include <fmt/format.h>

#include <cmath>
#include <cstdio>
#include <deque>
#include <map>
#include <sstream>
#include <thread>

#include "baseline.hpp"
#include "caller.hpp"
#include "driver/timing.hpp"
#include "inputs.hpp"
#include "peer.hpp"
#include "text/json.hpp"

namespace moe_router::bench {
namespace {

namespace fs = std::filesystem;
using conformance::Contender;
using conformance::Inputs;
using conformance::kPoolRows;
using conformance::repeating;

constexpr const char* kUsage = R"(usage: bench_selection [OPTION]... SUITE TOKENS,... CONFIG...
SUITE
  bf16, f16, f32      the usual input of that type
  hard                skewed and degenerate inputs beside the usual one
  serving             placement, padding, a shared expert and load counts
  threads             two threads
OPTION
  --set KEY=VALUE     changes a key of each config, such as backend_options.max_isa=avx2
  --peer LIBRARY      also times another build's libmoe_router.so, which must give the same bits
  --baseline          also times partial_sort and two floors; for bf16 and f32
  --beside KEY=VALUE,...  also times the config with these changes; for bf16, f16 and f32)";

struct Job {
  std::string suite;
  Setup setup{.config = {}, .settings = {{"backend", "cpu_generic"}, {"threads", "1"}}};
  moer_routing routing{};
  fs::path peer;
  bool baseline = false;
  std::vector<std::string> variants;
  mutable std::map<moer_dtype, Inputs> drawn;  // for `routing`

  [[nodiscard]] const Inputs& usual(moer_dtype dtype) const {
    if (!drawn.contains(dtype)) drawn[dtype] = usual_inputs(routing, dtype);
    return drawn[dtype];
  }
};

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

Settings parse_settings(const std::string& list) {
  Settings settings;
  for (const std::string& item : split(list)) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos)
      throw std::runtime_error("found " + item + ", wanted KEY=VALUE");
    settings.emplace_back(item.substr(0, equals), item.substr(equals + 1));
  }
  return settings;
}

// Times `ours` as "moe-router", the peer on the same calls, and `named`.
void measure(const Job& job, Caller& ours, std::map<std::string, Contender> named,
             std::string_view input = "usual") {
  named["moe-router"] = repeating(std::ref(ours));
  std::optional<Peer> peer;
  if (!job.peer.empty()) named["peer"] = repeating(std::ref(peer.emplace(job.peer, ours)));
  std::vector<Contender> contenders;
  contenders.reserve(named.size());
  for (const auto& entry : named) contenders.push_back(entry.second);
  const std::vector<conformance::Timing> timings =
      conformance::time_in_turns(contenders, {.turns = 21, .turn_microseconds = 1000});
  Json microseconds = Json::object();
  auto timing = timings.begin();
  for (const auto& entry : named) microseconds[entry.first] = timing++->microseconds;
  fmt::print("{}\n", json_text({{"suite", job.suite},
                                {"model", job.setup.config.stem().string()},
                                {"tokens", job.setup.tokens},
                                {"input", input},
                                {"isa", ours.router().backend_info().isa},
                                {"microseconds", microseconds}}));
  std::fflush(stdout);
}

// Ties and the baseline's rounding may swap experts, so rows are compared by their sorted weights.
void check_agreement(const Job& job, const Inputs& inputs, Baseline& baseline) {
  constexpr int64_t kRows = 1024;
  const int k = job.routing.top_k;
  const Caller ours(job.setup, inputs);
  ours.call().run();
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
                                         job.setup.config.string(), differing, kRows));
  }
}

void time_baseline(const Job& job, const Inputs& inputs, Caller& ours,
                   std::map<std::string, Contender> named) {
  const int64_t tokens = job.setup.tokens;
  const moer_dtype dtype = inputs["logits"].dtype;
  Baseline baseline(job.routing, inputs["correction_bias"].numbers());
  check_agreement(job, inputs, baseline);
  std::vector<int32_t> ids(tokens * job.routing.top_k);
  std::vector<float> weights(ids.size());
  conformance::Rotation rotation(ours.call().args(), tokens);
  const size_t batch_bytes = inputs["logits"].bytes.size() / kPoolRows * tokens;
  const auto next = [&] { return rotation.next().logits->data; };
  named["baseline"] =
      repeating([&] { baseline.route(next(), dtype, tokens, ids.data(), weights.data()); });
  named["scoring"] = repeating([&] { baseline.score(next(), dtype, tokens); });
  named["reading"] = repeating([&] { read_all(next(), batch_bytes); });
  measure(job, ours, std::move(named));
}

void time_usual_input(const Job& job, moer_dtype dtype) {
  const Inputs& inputs = job.usual(dtype);
  Caller ours(job.setup, inputs);
  std::deque<Caller> variants;
  std::map<std::string, Contender> named;
  for (const std::string& changes : job.variants) {
    const Setup setup = job.setup.with(parse_settings(changes));
    variants.emplace_back(setup, usual_inputs(setup.resolved().routing(), dtype));
    named[changes] = repeating(std::ref(variants.back()));
  }
  job.baseline ? time_baseline(job, inputs, ours, std::move(named))
               : measure(job, ours, std::move(named));
}

void time_hard_inputs(const Job& job) {
  for (const HardInput& kind : hard_inputs()) {
    if (kind.needs_bias && job.routing.use_correction_bias == 0) continue;
    Inputs inputs = job.usual(kind.dtype);
    Caller usual(job.setup, inputs);
    kind.change(inputs["logits"], inputs["correction_bias"]);
    Caller hard(job.setup, inputs);
    measure(job, hard, {{"usual", repeating(std::ref(usual))}}, kind.name);
  }
}

void time_serving(const Job& job) {
  const Inputs& inputs = job.usual(MOER_BF16);
  Caller plain(job.setup, inputs);
  Setup setup = job.setup;
  setup.serving = true;
  Caller serving(setup, inputs);
  measure(job, serving, {{"plain", repeating(std::ref(plain))}});
}

// Two routers that share nothing show what a second thread can give on this machine just now.
void time_threads(const Job& job) {
  const Inputs& inputs = job.usual(MOER_BF16);
  Caller one(job.setup, inputs);
  Caller other(job.setup, inputs);
  Caller pooled(job.setup.with({{"threads", "2"}}), inputs);
  const Contender apart = [&](int64_t calls) {
    const std::jthread second(repeating(std::ref(other)), calls / 2);
    repeating(std::ref(one))(calls - calls / 2);
  };
  measure(job, one, {{"threads", repeating(std::ref(pooled))}, {"apart", apart}});
}

void run(const Job& job) {
  if (job.setup.tokens < 1 || job.setup.tokens > kPoolRows) {
    throw std::runtime_error(
        fmt::format("TOKENS holds {}, wanted 1 to {}", job.setup.tokens, kPoolRows));
  }
  if (job.suite == "bf16") return time_usual_input(job, MOER_BF16);
  if (job.suite == "f32") return time_usual_input(job, MOER_F32);
  if (job.baseline) throw std::runtime_error(kUsage);
  if (job.suite == "f16") return time_usual_input(job, MOER_F16);
  if (!job.variants.empty()) throw std::runtime_error(kUsage);
  if (job.suite == "hard") return time_hard_inputs(job);
  if (job.suite == "serving") return time_serving(job);
  if (job.suite == "threads") return time_threads(job);
  throw std::runtime_error(kUsage);
}

void run(std::deque<std::string> words) {
  const auto take = [&] {
    if (words.empty()) throw std::runtime_error(kUsage);
    std::string word = std::move(words.front());
    words.pop_front();
    return word;
  };
  Job job;
  for (job.suite = take(); job.suite.starts_with("--"); job.suite = take()) {
    if (job.suite == "--set") {
      job.setup = job.setup.with(parse_settings(take()));
    } else if (job.suite == "--peer") {
      job.peer = take();
    } else if (job.suite == "--baseline") {
      job.baseline = true;
    } else if (job.suite == "--beside") {
      job.variants.push_back(take());
    } else {
      throw std::runtime_error(kUsage);
    }
  }
  const std::vector<std::string> batches = split(take());
  do {
    job.setup.config = take();
    job.routing = job.setup.resolved().routing();
    job.drawn.clear();
    for (const std::string& tokens : batches) {
      job.setup.tokens = std::stoll(tokens);
      run(job);
    }
  } while (!words.empty());
}

}  // namespace
}  // namespace moe_router::bench

int main(int argc, char** argv) try {
  moe_router::bench::run(std::deque<std::string>(argv + 1, argv + argc));
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
