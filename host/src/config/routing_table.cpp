#include "config/routing_table.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "config/config.hpp"
#include "config/scalars.hpp"
#include "config/unknown_key.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "moe_router/kit/settings.hpp"
#include "moe_router/kit/structs.hpp"

namespace moe_router::config {
namespace {

using kit::kSettings;
using kit::Setting;
using Type = Setting::Type;
using Default = Setting::Default;

std::string wanted(const Setting& setting) {
  if (!setting.wanted.empty()) return std::string(setting.wanted);
  if (setting.type == Type::kChoice) return fmt::format("one of {}", joined(setting.choices));
  return fmt::format("a whole number from {} to {}", static_cast<int>(setting.least),
                     static_cast<int>(setting.most));
}

std::optional<double> parse(const Setting& setting, std::string_view text) {
  if (setting.type == Type::kReal) return parse_float(text);
  if (setting.type == Type::kChoice) {
    const auto found = std::find(setting.choices.begin(), setting.choices.end(), lower_case(text));
    return setting.least + (found - setting.choices.begin());  // past `most` if it is unknown
  }
  const std::optional<bool> flag = parse_boolean(text);
  if (setting.type == Type::kBoolean && flag) return *flag;
  return parse_integer(text);
}

Json to_json(const Setting& setting, double value) {
  switch (setting.type) {
    case Type::kReal: return static_cast<float>(value);
    case Type::kBoolean: return value != 0;
    case Type::kInteger: return static_cast<int32_t>(value);
    default:
      if (!setting.allows(value)) return nullptr;
      return setting.choices[static_cast<size_t>(value - setting.least)];
  }
}

constexpr float kPhiJitterEpsilon = 0.01F;

// Whether a setting that only goes with an addition has a meaning here.
bool applies(const Setting& setting, moer_routing routing) {
  if (setting.part_of == 0) return true;
  setting.put(routing, 0);
  return (kit::settings_of(routing) & setting.part_of) != 0;
}

// The combinations of rules that have no meaning. Each is blamed on a key that is off by default.
void check_rules(const moer_routing& routing, const StatedRouting& stated) {
  const auto need = [&](bool holds, std::string_view key, std::string_view value,
                        std::string_view what) {
    if (!holds) refuse_at(stated.at(key).where, fmt::format("{} {} needs {}", key, value, what));
  };
  if (routing.bias_target == MOER_BIAS_ON_LOGITS) {
    need(routing.use_correction_bias != 0, "bias_target", "logits", "use_correction_bias: true");
  }
  if (routing.shared_weight_func != MOER_SHARED_WEIGHT_CONSTANT) {
    need(routing.num_fused_shared_experts > 0, "shared_weight_func",
         kit::kSharedWeightFuncs[routing.shared_weight_func], "num_fused_shared_experts above 0");
  }
  if (routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT) {
    const auto joint_needs = [&](bool holds, std::string_view what) {
      need(holds, "shared_weight_func", "joint", what);
    };
    joint_needs(routing.scoring_func == MOER_SCORING_SIGMOID, "scoring_func: sigmoid");
    joint_needs(routing.renormalize != 0, "renormalize: true");
    joint_needs(routing.shared_expert_weight == 1, "shared_expert_weight: 1");
  }
  if (routing.scoring_func != MOER_SCORING_SPARSEMIXER) {
    need(routing.jitter_epsilon == 0, "jitter_epsilon", fmt::to_string(routing.jitter_epsilon),
         "scoring_func: sparsemixer");
    return;
  }
  const auto mixer_needs = [&](bool holds, std::string_view what) {
    need(holds, "scoring_func", "sparsemixer", what);
  };
  mixer_needs(routing.top_k == 2, "top_k: 2");
  mixer_needs(routing.use_correction_bias == 0, "use_correction_bias: false");
  mixer_needs(routing.num_expert_group == 1, "num_expert_group: 1");
  mixer_needs(routing.logit_softcap == 0, "logit_softcap: 0");
  mixer_needs(routing.renormalize == 0, "renormalize: false");
}

void check_counts(const moer_routing& routing, const StatedRouting& stated) {
  // Blames the first of `keys` that was stated. The last one always was.
  const auto fail = [&](std::initializer_list<std::string_view> keys, const std::string& reason) {
    const auto* key = std::find_if(keys.begin(), keys.end() - 1,
                                   [&](auto name) { return stated.contains(name); });
    refuse_at(stated.at(*key).where, reason);
  };
  const int experts = routing.num_experts;
  const int groups = routing.num_expert_group;
  if (routing.top_k > experts) {
    fail({"top_k"}, fmt::format("top_k {} is more than num_experts {}", routing.top_k, experts));
  }
  if (experts % groups != 0) {
    fail({"num_expert_group"},
         fmt::format("num_expert_group {} does not divide num_experts {}", groups, experts));
  }
  if (routing.topk_group > groups) {
    fail({"topk_group"},
         fmt::format("topk_group {} is more than num_expert_group {}", routing.topk_group, groups));
  }
  if (const int kept = routing.topk_group * (experts / groups); kept < routing.top_k) {
    fail({"topk_group", "num_expert_group"},
         fmt::format("topk_group {} of {} groups keeps {} experts, fewer than top_k {}",
                     routing.topk_group, groups, kept, routing.top_k));
  }
  if (groups > 1 && routing.group_score == MOER_GROUP_SCORE_UNSET) {
    fail({"num_expert_group"}, fmt::format("num_expert_group {} needs group_score, one of {}",
                                           groups, joined(kit::kGroupScores)));
  }
  if (routing.num_physical_experts < experts) {
    fail({"num_physical_experts"},
         fmt::format("num_physical_experts {} is less than num_experts {}",
                     routing.num_physical_experts, experts));
  }
}

}  // namespace

std::vector<std::string_view> routing_keys() { return names_in(kSettings, &Setting::key); }

void state(StatedRouting& stated, const YamlNode& entry, const std::string& where) {
  const auto* setting = std::ranges::find(kSettings, entry.key, &Setting::key);
  if (setting == kSettings.end()) refuse_unknown_key(entry, routing_keys(), where);
  if (entry.kind == YamlNode::Kind::kNull) {
    stated.erase(setting->key);
    return;
  }
  const kit::StandardFloatMode mode;
  const std::optional<double> value = parse(*setting, trimmed(entry.text));
  if (!value || !setting->allows(*value)) {
    const bool number = setting->type == Type::kInteger || setting->type == Type::kReal;
    refuse_at(where, fmt::format("{} is {}, wanted {}{}", entry.key, describe(entry),
                                 wanted(*setting), number ? number_hint(entry.text) : ""));
  }
  stated[setting->key] = {*value, where};
}

StatedRouting state_all(const moer_routing& routing, const std::string& where) {
  const kit::StandardFloatMode mode;
  if (routing.reserved != 0)
    throw Error(MOER_UNSUPPORTED, where + " sets a field of a later release");
  StatedRouting stated;
  for (const Setting& setting : kSettings) {
    const double value = setting.get(routing);
    if (value == 0 && !applies(setting, routing)) continue;
    if (setting.allows(value) || (value == 0 && setting.rule == Default::kDerived)) {
      stated[setting.key] = {value, where};
    } else if (value != 0 || setting.rule == Default::kFixed) {
      refuse_at(where,
                fmt::format("{} is {}, wanted {}", setting.key,
                            setting.type == Type::kReal ? fmt::to_string(routing.*setting.real)
                                                        : std::to_string(routing.*setting.integer),
                            wanted(setting)));
    }
  }
  return stated;
}

moer_routing complete(const StatedRouting& stated, const std::string& where) {
  const kit::StandardFloatMode mode;
  moer_routing routing = kit::routing_defaults();
  std::vector<std::string> missing;
  for (const Setting& setting : kSettings) {
    if (const auto found = stated.find(setting.key); found != stated.end()) {
      setting.put(routing, found->second.value);
    } else if (setting.rule == Default::kRequired) {
      missing.push_back(fmt::format("{} ({})", setting.key, wanted(setting)));
    }
  }
  if (!missing.empty()) refuse_at(where, "routing is missing " + joined(missing));
  if (routing.num_physical_experts == 0) routing.num_physical_experts = routing.num_experts;
  if (routing.scoring_func == MOER_SCORING_SPARSEMIXER && !stated.contains("jitter_epsilon")) {
    routing.jitter_epsilon = kPhiJitterEpsilon;
  }
  check_rules(routing, stated);
  check_counts(routing, stated);
  return routing;
}

Json routing_json(const moer_routing& routing) {
  const kit::StandardFloatMode mode;
  Json json = Json::object();
  for (const Setting& setting : kSettings) {
    json[std::string(setting.key)] =
        applies(setting, routing) ? to_json(setting, setting.get(routing)) : Json();
  }
  return json;
}

}  // namespace moe_router::config
