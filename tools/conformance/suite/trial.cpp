#include "suite/trial.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "cases/dispatch.hpp"
#include "cases/generate.hpp"
#include "cases/typical.hpp"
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
  Case alone{.routing = test.routing, .gate_form = test.gate_form};
  const Tensor& hidden = test.in["hidden_states"];
  alone.in["gate_weight"] = test.in["gate_weight"];
  alone.in["gate_bias"] = test.in["gate_bias"];
  add_typical_inputs(alone, {1, hidden.dtype, hidden.columns});
  alone.in["hidden_states"].set_row(0, hidden.row_bytes(row));
  add_output(alone, "weights");
  add_output(alone, "ids");
  add_output(alone, "logits_out");

  const Call call(alone, target);
  call.run();
  const Tensor got = call.outputs()["logits_out"];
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
    if (stated.contains("exact_gate")) exact_gate_ = stated.at("exact_gate").get<bool>();
    device_ = device_of(stated);
  }

  std::pair<News, std::string> run(uint64_t seed) {
    std::optional<Router> router;
    try {
      // Until a router has named the backend, only the settings of ABI 1.0 are known to be served.
      if (path_.empty()) meet(create(seed));
      router.emplace(create(seed));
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
  [[nodiscard]] bool is_exact(uint64_t seed) const {
    return exact_gate_.value_or(has_exact_gate(seed, settings_));
  }

  // A backend may serve these settings only without its optional tensors.
  Router create(uint64_t seed) {
    const moer_routing routing = routing_ ? *routing_ : routing_of(seed, settings_);
    tell_(News::kCase, fmt::format("  case {}: {}", seed, describe_settings(routing)));
    config_.set_routing(routing);
    if ((settings_ & MOER_SETTING_EXACT_GATE) != 0) {
      config_.set("exact_gate", is_exact(seed) ? "true" : "false");
    }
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
    settings_ |= probe_backend(table_of(path_), device_).settings;
    on_cpu_ = info.at("device") == "cpu";
    // So that `auto` or a list does not hand some cases to another backend.
    config_.set("backend", Json(path_).dump());
    tell_(News::kBackend, fmt::format("{} ({}) from {}", backend.at("name").get<std::string>(),
                                      router.backend_info().isa, path_));
    std::vector<std::string> served = kit::names_of_uses(router.serves());
    for (std::string& name : kit::names_of_settings(settings_)) served.push_back(std::move(name));
    tell_(News::kServed, fmt::format("{}", fmt::join(served, ", ")));
  }

  // Returns what is wrong with them.
  std::string try_refusals(const Router& router, uint64_t seed) {
    const Case plain = make_case(seed, {.routing = router.routing(), .tokens = 3});
    const RefusalReport refusals = check_refusals(table_of(path_), device_, plain);
    tell_(News::kRefusals, std::to_string(refusals.checks));
    return refusals.fault;
  }

  template <class Args>
  Verdict try_case(const CaseOf<Args>& test, const Target& target) {
    tell_(News::kCase, test.describe());
    return check(test, target);
  }

  Verdict try_route(const Router& router, const Case& test, const Target& target) {
    tell_(News::kCase, test.describe());
    const Call call(test, target);
    call.run();
    Verdict verdict = call.judge();
    const bool invariant = (router.backend_info().flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0;
    // An exact gate has just been held to more than this.
    if (verdict.level == Level::kWrong || !invariant || test.exact_gate ||
        !test.out["logits_out"]) {
      return verdict;
    }
    const std::string fault = batch_dependence(test, call.outputs()["logits_out"], target);
    return fault.empty() ? verdict : Verdict{Level::kWrong, fault};
  }

  // Five seeds in seven also try an operation besides route, if the router allows it.
  Verdict try_other(uint64_t seed, const CaseOptions& options, const Target& target) {
    constexpr std::array<moer_uses, 7> kTurns{MOER_USE_PLAN, MOER_USE_PERMUTE, MOER_USE_COMBINE,
                                              MOER_USE_PLAN, MOER_USE_GATE_LOGITS};
    switch (kTurns[seed % kTurns.size()] & options.uses) {
      case MOER_USE_PLAN: return try_case(make_plan_case(seed, {.uses = options.uses}), target);
      case MOER_USE_PERMUTE: return try_case(make_permute_case(seed), target);
      case MOER_USE_COMBINE: return try_case(make_combine_case(seed), target);
      case MOER_USE_GATE_LOGITS: return try_case(make_logits_case(seed, options), target);
      default: return {Level::kIdentical, ""};
    }
  }

  Verdict judge(const Router& router, uint64_t seed) {
    CaseOptions options{.uses = router.uses(),
                        .routing = routing_,
                        .settings = settings_,
                        .exact_gate = is_exact(seed)};
    if ((options.uses & MOER_USE_HIDDEN_STATES) != 0) {
      options.uses |= router.serves() & (MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS);
    }
    Target target = host_target(router);
    if (on_cpu_ && seed % 3 == 0) target.pool = &kOddPool;
    // Route comes last, since only its case can be right without being identical, and the suite
    // reports that with the last description.
    if (Verdict other = try_other(seed, options, target); other.level == Level::kWrong)
      return other;
    Verdict verdict = try_route(router, make_case(seed, options), target);
    if (verdict.level == Level::kWrong || std::exchange(tried_refusals_, true)) return verdict;
    const std::string fault = try_refusals(router, seed);
    return fault.empty() ? verdict : Verdict{Level::kWrong, fault};
  }

  Config& config_;
  const Tell& tell_;
  std::optional<moer_routing> routing_;
  std::optional<bool> exact_gate_;
  bool uses_are_stated_ = false;
  DeviceChoice device_;
  std::string path_;                            // empty until a router has been created
  moer_settings settings_ = MOER_SETTINGS_1_0;  // that the backend serves
  bool on_cpu_ = false;
  bool tried_refusals_ = false;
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
