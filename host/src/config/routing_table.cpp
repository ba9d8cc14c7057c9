#include "config/routing_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "config/config.hpp"
#include "config/scalars.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "moe_router/kit/structs.hpp"

namespace moe_router {
namespace config {
namespace {

enum class Type { kInteger, kReal, kBoolean, kChoice };
enum class Default { kRequired, kFixed, kDerived };  // a field without a fixed default starts at 0

struct Setting {
  std::string_view key;
  Type type;
  int32_t moer_routing::*integer = nullptr;
  float moer_routing::*real = nullptr;
  double least = 0;
  double most = 1;
  std::span<const std::string_view> choices{};  // the names of `least` and up
  std::string_view wanted{};                    // where the limits don't say it well
  Default rule = Default::kRequired;
  double fallback = 0;

  [[nodiscard]] constexpr Setting by_default(double value) const {
    Setting copy = *this;
    copy.rule = Default::kFixed;
    copy.fallback = value;
    return copy;
  }
  [[nodiscard]] constexpr Setting derived() const {
    Setting copy = *this;
    copy.rule = Default::kDerived;
    return copy;
  }
};

using Integer = int32_t moer_routing::*;
using Real = float moer_routing::*;

constexpr Setting integer(std::string_view key, Integer field, double least, double most) {
  return {key, Type::kInteger, field, nullptr, least, most};
}
constexpr Setting real(std::string_view key, Real field, float least, float most,
                       std::string_view wanted) {
  return {key, Type::kReal, nullptr, field, least, most, {}, wanted};
}
constexpr Setting boolean(std::string_view key, Integer field) {
  return {key, Type::kBoolean, field, nullptr, 0, 1, {}, "true or false"};
}
constexpr Setting choice(std::string_view key, Integer field, double first,
                         std::span<const std::string_view> names) {
  return {key, Type::kChoice, field, nullptr, first, first + names.size() - 1, names};
}

using R = moer_routing;
using Float = std::numeric_limits<float>;
constexpr std::array<std::string_view, 4> kScoring{"softmax", "sigmoid", "sqrtsoftplus", "none"};
constexpr std::array<std::string_view, 2> kGroupScores{"max", "top2_sum"};
constexpr std::array<std::string_view, 2> kReplicaChoices{"row_modulo", "row_hash"};

// clang-format off
constexpr std::array kSettings{
  integer("num_experts", &R::num_experts, 1, MOER_MAX_EXPERTS),
  integer("top_k", &R::top_k, 1, MOER_MAX_TOP_K),
  choice("scoring_func", &R::scoring_func, MOER_SCORING_SOFTMAX, kScoring),
  boolean("renormalize", &R::renormalize),
  real("renormalize_epsilon", &R::renormalize_epsilon, 1e-20F, 1,
       "a number from 1e-20 to 1").by_default(1e-20F),
  boolean("use_correction_bias", &R::use_correction_bias).by_default(0),
  integer("num_expert_group", &R::num_expert_group, 1, MOER_MAX_EXPERTS).by_default(1),
  integer("topk_group", &R::topk_group, 1, MOER_MAX_EXPERTS).by_default(1),
  choice("group_score", &R::group_score, MOER_GROUP_SCORE_MAX, kGroupScores).derived(),
  real("routed_scaling_factor", &R::routed_scaling_factor, Float::denorm_min(), 1e4F,
       "a number above 0, at most 1e4").by_default(1),
  real("logit_softcap", &R::logit_softcap, 1e-3F, 1e4F,
       "0 for no cap, or a number from 1e-3 to 1e4").by_default(0),
  integer("num_fused_shared_experts", &R::num_fused_shared_experts, 0,
          MOER_MAX_SHARED_EXPERTS).by_default(0),
  real("shared_expert_weight", &R::shared_expert_weight, Float::lowest(), Float::max(),
       "a finite number that f32 can hold").by_default(1),
  integer("num_physical_experts", &R::num_physical_experts, 1,
          MOER_MAX_PHYSICAL_EXPERTS).derived(),
  choice("replica_choice", &R::replica_choice, MOER_REPLICA_ROW_MODULO,
         kReplicaChoices).by_default(MOER_REPLICA_ROW_MODULO),
  integer("padding_id", &R::padding_id, -1, 0).by_default(-1),
};
// clang-format on

double get(const moer_routing& routing, const Setting& setting) {
  if (setting.type == Type::kReal) return routing.*setting.real;
  return routing.*setting.integer;
}

void put(moer_routing& routing, const Setting& setting, double value) {
  if (setting.type == Type::kReal) {
    routing.*setting.real = static_cast<float>(value);
  } else {
    routing.*setting.integer = static_cast<int32_t>(value);
  }
}

bool allows(const Setting& setting, double value) {
  return (value >= setting.least && value <= setting.most) ||
         (setting.rule == Default::kFixed && value == setting.fallback);
}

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

std::string to_json(const Setting& setting, double value) {
  switch (setting.type) {
    case Type::kReal: return format_float(static_cast<float>(value));
    case Type::kBoolean: return value != 0 ? "true" : "false";
    case Type::kInteger: return fmt::format("{}", static_cast<int32_t>(value));
    default:
      if (!allows(setting, value)) return "null";
      return json_string(setting.choices[static_cast<size_t>(value - setting.least)]);
  }
}

void check_together(const moer_routing& routing, const StatedRouting& stated) {
  // Blames the first of `keys` that was stated. The last one always was.
  const auto fail = [&](std::initializer_list<std::string_view> keys, const std::string& reason) {
    const auto* key = std::find_if(keys.begin(), keys.end() - 1,
                                   [&](auto name) { return stated.contains(name); });
    refuse(stated.at(*key).where, reason);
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
                                           groups, joined(kGroupScores)));
  }
  if (routing.num_physical_experts < experts) {
    fail({"num_physical_experts"},
         fmt::format("num_physical_experts {} is less than num_experts {}",
                     routing.num_physical_experts, experts));
  }
}

}  // namespace

std::vector<std::string_view> routing_keys() {
  std::vector<std::string_view> keys;
  keys.reserve(kSettings.size());
  for (const Setting& setting : kSettings) keys.push_back(setting.key);
  return keys;
}

void state(StatedRouting& stated, const YamlNode& entry, const std::string& where) {
  const auto* setting = std::find_if(kSettings.begin(), kSettings.end(),
                                     [&](const Setting& row) { return row.key == entry.key; });
  if (setting == kSettings.end()) refuse(where, "unknown routing key " + in_quotes(entry.key));
  if (entry.kind == YamlNode::Kind::kNull) {
    stated.erase(setting->key);
    return;
  }
  const kit::StandardFloatMode mode;
  const std::optional<double> value = parse(*setting, trimmed(entry.text));
  if (!value || !allows(*setting, *value)) {
    const bool number = setting->type == Type::kInteger || setting->type == Type::kReal;
    refuse(where, fmt::format("{} is {}, wanted {}{}", entry.key, describe(entry), wanted(*setting),
                              number ? number_hint(entry.text) : ""));
  }
  stated[setting->key] = {*value, where};
}

StatedRouting state_all(const moer_routing& routing, const std::string& where) {
  const kit::StandardFloatMode mode;
  StatedRouting stated;
  for (const Setting& setting : kSettings) {
    const double value = get(routing, setting);
    if (allows(setting, value) || (value == 0 && setting.rule == Default::kDerived)) {
      stated[setting.key] = {value, where};
    } else if (value != 0 || setting.rule == Default::kFixed) {
      refuse(where,
             fmt::format("{} is {}, wanted {}", setting.key,
                         setting.type == Type::kReal ? to_json(setting, value)
                                                     : std::to_string(routing.*setting.integer),
                         wanted(setting)));
    }
  }
  return stated;
}

moer_routing complete(const StatedRouting& stated, const std::string& where) {
  const kit::StandardFloatMode mode;
  moer_routing routing = routing_defaults();
  std::vector<std::string> missing;
  for (const Setting& setting : kSettings) {
    if (const auto found = stated.find(setting.key); found != stated.end()) {
      put(routing, setting, found->second.value);
    } else if (setting.rule == Default::kRequired) {
      missing.push_back(fmt::format("{} ({})", setting.key, wanted(setting)));
    }
  }
  if (!missing.empty()) refuse(where, "routing is missing " + joined(missing));
  if (routing.num_physical_experts == 0) routing.num_physical_experts = routing.num_experts;
  check_together(routing, stated);
  return routing;
}

moer_routing routing_defaults() {
  auto routing = kit::sized<moer_routing>();
  for (const Setting& setting : kSettings) put(routing, setting, setting.fallback);
  return routing;
}

}  // namespace config

std::string routing_json(const moer_routing& routing) {
  const kit::StandardFloatMode mode;
  std::vector<std::string> members;
  members.reserve(config::kSettings.size());
  for (const auto& setting : config::kSettings) {
    members.push_back(
        fmt::format("\"{}\": {}", setting.key, to_json(setting, get(routing, setting))));
  }
  return fmt::format("{{{}}}", joined(members));
}

}  // namespace moe_router
