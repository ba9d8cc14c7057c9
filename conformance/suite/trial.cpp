#include "suite/trial.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cases/generate.hpp"
#include "reference/route.hpp"
#include "suite/host_target.hpp"
#include "suite/refusals.hpp"

namespace moe_router::conformance {
namespace {

using Json = nlohmann::json;

// A legal pool that no machine has: it runs the tasks backwards, as five workers.
constexpr int kOddWorkers = 5;
void run_backwards(void* /*context*/, int64_t tasks, moer_task_fn run, void* task_context) {
  while (tasks-- > 0) run(task_context, tasks, static_cast<int32_t>(tasks * 3 % kOddWorkers));
}
constexpr moer_thread_pool kOddPool{sizeof(moer_thread_pool), nullptr, run_backwards, kOddWorkers};

// The table of a plugin that the host has loaded, and never unloads.
moer_plugin table_of(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) throw Error(MOER_INTERNAL, path + " is not loaded");
  const auto get = reinterpret_cast<moer_get_plugin_fn>(dlsym(library, MOER_PLUGIN_SYMBOL));
  const moer_plugin* given = get();
  moer_plugin table{};
  std::memcpy(&table, given, std::min<uint64_t>(given->struct_size, sizeof(table)));
  return table;
}

DeviceChoice device_of(const Json& stated) {
  const std::string name = stated.value("device", "");
  const size_t colon = name.find(':');
  DeviceChoice device{.index =
                          colon == std::string::npos ? -1 : std::stoll(name.substr(colon + 1))};
  for (const auto& [key, value] : stated.at("backend_options").items()) {
    device.options.emplace_back(key, value.get<std::string>());
  }
  return device;
}

// Routes the last row that is not padding as a batch of its own.
std::string batch_dependence(const Case& test, const Tensor& logits, const Target& target) {
  int64_t row = test.tokens() - 1;
  while (row >= 0 && is_padding(test, row)) --row;
  if (row < 0) return {};
  Case alone = make_case(test.seed, {.routing = test.routing, .tokens = 1});
  const Tensor& hidden = test.in.hidden_states;
  alone.in.logits = {};
  alone.in.gate_weight = test.in.gate_weight;
  alone.in.gate_bias = test.in.gate_bias;
  alone.in.hidden_states = Tensor::matrix(hidden.dtype, 1, hidden.columns);
  for (int64_t h = 0; h < hidden.columns; ++h)
    alone.in.hidden_states.set_bits(0, h, hidden.bits(row, h));
  alone.out.logits = Tensor::matrix(MOER_F32, 1, logits.columns);

  const Call call(alone, target);
  target.route(call.args());
  const Tensor got = call.outputs().logits;
  for (int64_t expert = 0; expert < logits.columns; ++expert) {
    if (got.bits(0, expert) == logits.bits(row, expert)) continue;
    return fmt::format(
        "declares a batch-invariant gate, but logits_out[{}, {}] is {}, and {} for that row alone",
        row, expert, logits.number(row, expert), got.number(0, expert));
  }
  return {};
}

class Trials {
 public:
  Trials(Config& config, const Tell& tell) : config_(config), tell_(tell) {
    const Json stated = Json::parse(config.describe()).at("config");
    if (stated.contains("routing")) routing_ = config.routing();
    uses_are_stated_ = stated.contains("uses");
    device_ = device_of(stated);
  }

  std::pair<News, std::string> run(uint64_t seed) {
    const moer_routing routing = routing_ ? *routing_ : settings_of(seed);
    tell_(News::kCase, fmt::format("  case {}: {}", seed, describe_settings(routing)));
    std::optional<Router> router;
    try {
      router.emplace(create(routing));
    } catch (const Error& refusal) {
      if (refusal.status() == MOER_UNSUPPORTED) return {News::kRefused, refusal.what()};
      if (path_.empty()) return {News::kUnusable, refusal.what()};
      return {News::kWrong,
              fmt::format("create failed, and not with MOER_UNSUPPORTED: {}", refusal.what())};
    }
    try {
      const Verdict verdict = judge(*router, seed);
      if (verdict.level == Level::kIdentical) return {News::kIdentical, ""};
      return {verdict.level == Level::kRight ? News::kRight : News::kWrong, verdict.difference};
    } catch (const Error& failure) {
      return {News::kWrong, fmt::format("a valid call failed: {}", failure.what())};
    }
  }

 private:
  // A backend may serve these settings only without its optional tensors.
  Router create(const moer_routing& routing) {
    config_.set_routing(routing);
    if (uses_are_stated_) return Router(config_);
    try {
      return Router(config_.set("uses", "null"));
    } catch (const Error& refusal) {
      if (refusal.status() != MOER_UNSUPPORTED) throw;
      return Router(config_.set("uses", "[]"));
    }
  }

  void meet(const Router& router) {
    const Json info = Json::parse(router.describe());
    const Json& backend = info.at("backend");
    path_ = backend.at("path");
    on_cpu_ = info.at("device") == "cpu";
    // So that `auto` or a list does not hand some cases to another backend.
    config_.set("backend", Json(path_).dump());
    tell_(News::kBackend, fmt::format("{} ({}) from {}", backend.at("name").get<std::string>(),
                                      router.backend_info().isa, path_));
  }

  // Returns what is wrong with them.
  std::string try_refusals(const Router& router, uint64_t seed) {
    const Case plain = make_case(seed, {.routing = router.routing(), .tokens = 3});
    const RefusalReport refusals = check_refusals(table_of(path_), device_, plain);
    tell_(News::kRefusals, std::to_string(refusals.checks));
    return refusals.fault;
  }

  Verdict judge(const Router& router, uint64_t seed) {
    const bool is_first = path_.empty();
    if (is_first) meet(router);
    const Case test = make_case(seed, {.uses = router.uses(), .routing = routing_});
    tell_(News::kCase, test.describe());
    Target target = host_target(router);
    if (on_cpu_ && seed % 3 == 0) target.pool = &kOddPool;
    const Call call(test, target);
    target.route(call.args());
    Verdict verdict = call.judge();
    if (verdict.level == Level::kWrong) return verdict;

    std::string fault = is_first ? try_refusals(router, seed) : "";
    const bool invariant = (router.backend_info().flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0;
    if (fault.empty() && invariant && test.out.logits) {
      fault = batch_dependence(test, call.outputs().logits, target);
    }
    return fault.empty() ? verdict : Verdict{Level::kWrong, fault};
  }

  Config& config_;
  const Tell& tell_;
  std::optional<moer_routing> routing_;
  bool uses_are_stated_ = false;
  DeviceChoice device_;
  std::string path_;  // empty until a router has been created
  bool on_cpu_ = false;
};

}  // namespace

void run_trials(Config& config, Seeds seeds, const Tell& tell) {
  try {
    Trials trials(config, tell);
    for (uint64_t done = 0; done < seeds.count; ++done) {
      const auto [news, text] = trials.run(seeds.first + done);
      tell(news, text);
      if (news == News::kWrong || news == News::kUnusable) return;
    }
  } catch (const std::exception& failure) {
    tell(News::kUnusable, failure.what());
  }
}

}  // namespace moe_router::conformance
