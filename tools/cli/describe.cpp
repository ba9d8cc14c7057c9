#include "describe.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "config_options.hpp"
#include "moe_router/kit/served.hpp"
#include "text/text.hpp"

namespace moe_router::cli {
namespace {

using Json = nlohmann::ordered_json;

// ASCII only, so no control character gets through.
void print_json(const Json& json) { fmt::print("{}\n", json.dump(2, ' ', true)); }

std::string scalar_text(const Json& value) {
  if (value.is_null()) return "";
  return value.is_string() ? printable(value.get<std::string>()) : value.dump(-1, ' ', true);
}

std::string text_of(const Json& value) {
  if (!value.is_array()) return scalar_text(value);
  std::vector<std::string> items;
  for (const Json& item : value) items.push_back(scalar_text(item));
  return fmt::format("[{}]", joined(items));
}

std::string member(const Json& object, const char* key) {
  return text_of(object.value(key, Json()));
}

void print_tree(const Json& object, int indent) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object() && !value.empty()) {
      fmt::print("{:{}}{}:\n", "", indent, printable(key));
      print_tree(value, indent + 2);
    } else if (const std::string text = text_of(value); !text.empty()) {
      fmt::print("{:{}}{}: {}\n", "", indent, printable(key), text);
    }
  }
}

std::string routing_summary(const Router& router) {
  const moer_routing& routing = router.routing();
  const Json named = Json::parse(router.describe()).at("routing");
  std::string text = fmt::format(
      "{} of {} experts, {}{}", routing.top_k, routing.num_experts,
      routing.scoring_func == MOER_SCORING_NONE ? "given scores" : member(named, "scoring_func"),
      routing.use_correction_bias != 0 ? " with a bias" : "");
  if (routing.num_expert_group > 1) {
    text += fmt::format(", {} of {} groups", routing.topk_group, routing.num_expert_group);
  }
  if (routing.renormalize != 0) text += ", renormalized";
  if (routing.routed_scaling_factor != 1) {
    text += fmt::format(", scaled by {}", routing.routed_scaling_factor);
  }
  if (routing.num_fused_shared_experts > 0) {
    text += fmt::format(", {} shared", routing.num_fused_shared_experts);
  }
  return text;
}

class Info final : public Command {
  Options options() override {
    return config_.options(true, {flag("--json", "Print JSON", json_)});
  }
  void run() override {
    const Config config = config_.load();
    Json info = Json::parse(Router(config).describe());
    info["model"] = Json::parse(config.describe()).at("model");
    json_ ? print_json(info) : print_tree(info, 0);
  }

  ConfigOptions config_;
  bool json_ = false;
};

class Backends final : public Command {
  Options options() override {
    return config_.options(false, {flag("--probe", "Open each, and say if it can run here", probe_),
                                   flag("--json", "Print JSON", json_)});
  }
  void run() override {
    const Json backends = Json::parse(config_.load().list_backends(probe_));
    if (json_) return print_json(backends);
    if (backends.empty()) {
      fmt::print(stderr,
                 "No plugin is in plugin_dirs, MOE_ROUTER_PLUGIN_PATH or beside the library.\n");
    }
    size_t width = 0;
    for (const Json& backend : backends) width = std::max(width, member(backend, "name").size());
    for (const Json& backend : backends) {
      fmt::print("{:{}}  {}\n", member(backend, "name"), width, member(backend, "path"));
      if (!probe_) continue;
      fmt::print("{:{}}  {}\n", "", width,
                 backend.value("available", false)
                     ? "can run here, on " + member(backend, "device")
                     : "cannot run here: " + member(backend, "reason"));
    }
  }

  ConfigOptions config_;
  bool probe_ = false;
  bool json_ = false;
};

}  // namespace

BackendFacts backend_facts(const Router& router) {
  const Json description = Json::parse(router.describe());
  const Json& backend = description.at("backend");
  const Json threads = description.value("threads", Json());
  const bool on_cpu = member(description, "device") == "cpu" && threads.is_number();
  return {member(backend, "name"), member(backend, "isa"), member(backend, "device_name"),
          on_cpu ? threads.get<int>() : 0};
}

void print_heading(const Router& router) {
  const BackendFacts facts = backend_facts(router);
  std::string text = fmt::format("{} ({})", facts.name, facts.isa);
  if (facts.threads > 0) {
    text += fmt::format(", {} thread{}", facts.threads, facts.threads == 1 ? "" : "s");
  }
  if (!facts.device_name.empty()) text += ", on " + facts.device_name;
  fmt::print("Backend  {}\nRouting  {}\n", text, routing_summary(router));
}

void fit_to_call(Config& config, moer_uses uses) {
  config.set("gate_scale", "1");
  if (Json::parse(config.describe()).at("config").contains("uses")) return;
  config.set("uses", fmt::format("[{}]", joined(kit::names_of_uses(uses))));
}

std::unique_ptr<Command> info_command() { return std::make_unique<Info>(); }
std::unique_ptr<Command> backends_command() { return std::make_unique<Backends>(); }

}  // namespace moe_router::cli
