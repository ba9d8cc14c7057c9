#include "suite/trial.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "suite/host_target.hpp"
#include "suite/properties.hpp"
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

  template <class Args>
  Verdict try_case(const Router& router, CaseOf<Args> test, const Target& target) {
    tell_(News::kCase, test.describe());
    const CallOf<Args> call(std::move(test), target);
    call.run();
    Verdict verdict = call.judge();
    if (verdict.level == Level::kWrong) return verdict;
    const std::string fault = batch_dependence(call, target, router.backend_info().flags);
    return fault.empty() ? verdict : Verdict{Level::kWrong, fault};
  }

  // Each seed also tries one of the other operations that the router allows.
  Verdict try_other(const Router& router, uint64_t seed, const CaseOptions& options,
                    const Target& target) {
    std::vector<std::function<Verdict()>> others;
    kit::for_each_operation([&]<class Args>(const Args& /*blank*/) {
      if (std::is_same_v<Args, moer_route_args> || !allows<Args>(options.uses)) return;
      others.emplace_back([&] { return try_case(router, draw_case<Args>(seed, options), target); });
    });
    if (others.empty()) return {Level::kIdentical, ""};
    return others[Random(seed << 1).between(0, std::ssize(others) - 1)]();
  }

  // The checks that a run makes once. Returns their fault.
  std::string try_once(const Router& router, uint64_t seed, CaseOptions options) {
    const Target target = host_target(router);
    const Announce announce = [&](const std::string& text) { tell_(News::kCase, text); };
    options.routing = router.routing();
    std::string fault;
    const bool is_first = accepted_++ == 0;
    if (is_first) {
      const RefusalReport refusals = check_refusals(table_of(path_), device_, router.routing());
      tell_(News::kRefusals, std::to_string(refusals.checks));
      fault = refusals.fault;
    }
    // A long batch waits a while for settings that make it cheap.
    const int most_experts = routing_ || accepted_ > 20 ? 1024 : 32;
    if (fault.empty() && router.routing().num_experts <= most_experts &&
        !std::exchange(tried_long_batches_, true)) {
      fault = fault_in_long_batches(seed, options, target, announce);
    }
    return fault.empty() && is_first ? fault_in_sharing(seed, options, target, announce) : fault;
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
    if (Verdict other = try_other(router, seed, options, target); other.level == Level::kWrong)
      return other;
    const Case test = make_case(seed, options);
    Verdict verdict = try_case(router, test, target);
    if (verdict.level == Level::kWrong) return verdict;
    if (std::string fault = try_once(router, seed, options); !fault.empty())
      return {Level::kWrong, fault};
    if (verdict.level == Level::kRight) tell_(News::kCase, test.describe());
    return verdict;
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
  int64_t accepted_ = 0;  // cases
  bool tried_long_batches_ = false;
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
