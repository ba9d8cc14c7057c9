// The contract's settings, a row each. Parsing, limits, printing and what a backend must serve
// all follow from the rows.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstddef>
#include <span>
#include <string_view>

#include "moe_router/kit/structs.hpp"

namespace moe_router::kit {

struct Setting {
  enum class Type { kInteger, kReal, kBoolean, kChoice };
  enum class Default { kRequired, kFixed, kDerived };  // without a fixed default it starts at 0
  using Integer = int32_t moer_routing::*;
  using Real = float moer_routing::*;

  // A value that came after ABI 1.0, with the bit by which a backend names it.
  struct Addition {
    double value = 0;
    moer_settings bit = 0;
  };

  std::string_view key;
  Type type;
  Integer integer = nullptr;
  Real real = nullptr;
  double least = 0;
  double most = 1;
  std::span<const std::string_view> choices{};  // the names of `least` and up
  std::string_view wanted{};                    // where the limits don't say it well
  Default rule = Default::kRequired;
  double fallback = 0;
  std::array<Addition, 2> additions{};
  moer_settings part_of = 0;  // the bit of the addition that gives it a meaning

  static constexpr Setting whole(std::string_view key, Integer field, double least, double most) {
    return {key, Type::kInteger, field, nullptr, least, most};
  }
  static constexpr Setting number(std::string_view key, Real field, float least, float most,
                                  std::string_view wanted) {
    return {key, Type::kReal, nullptr, field, least, most, {}, wanted};
  }
  static constexpr Setting boolean(std::string_view key, Integer field) {
    return {key, Type::kBoolean, field, nullptr, 0, 1, {}, "true or false"};
  }
  static constexpr Setting choice(std::string_view key, Integer field, double first,
                                  std::span<const std::string_view> names) {
    return {key, Type::kChoice, field, nullptr, first, first + names.size() - 1, names};
  }

  constexpr Setting by_default(double value) && {
    rule = Default::kFixed;
    fallback = value;
    return *this;
  }
  constexpr Setting derived() && {
    rule = Default::kDerived;
    return *this;
  }
  constexpr Setting adding(double value, moer_settings bit) && {
    additions.at(additions[0].bit == 0 ? 0 : additions[1].bit == 0 ? 1 : 2) = {value, bit};
    return *this;
  }

  constexpr Setting only_with(moer_settings bit) && {
    part_of = bit;
    return *this;
  }

  // A double holds any field exactly.
  [[nodiscard]] constexpr double get(const moer_routing& routing) const {
    if (type == Type::kReal) return routing.*real;
    return routing.*integer;
  }
  constexpr void put(moer_routing& routing, double value) const {
    if (type == Type::kReal) {
      routing.*real = static_cast<float>(value);
    } else {
      routing.*integer = static_cast<int32_t>(value);
    }
  }

  // The bit that a backend must name for this value; 0 for a value of ABI 1.0.
  [[nodiscard]] constexpr moer_settings bit_for(double value) const {
    for (const Addition& addition : additions) {
      if (addition.bit != 0 && addition.value == value) return addition.bit;
    }
    return 0;
  }
  [[nodiscard]] constexpr bool allows(double value) const {
    return (value >= least && value <= most) || (rule == Default::kFixed && value == fallback) ||
           bit_for(value) != 0;
  }
};

inline constexpr std::array<std::string_view, 5> kScoring{"softmax", "sigmoid", "sqrtsoftplus",
                                                          "none", "sparsemixer"};
inline constexpr std::array<std::string_view, 2> kGroupScores{"max", "top2_sum"};
inline constexpr std::array<std::string_view, 2> kReplicaChoices{"row_modulo", "row_hash"};
inline constexpr std::array<std::string_view, 2> kBiasTargets{"scores", "logits"};
inline constexpr std::array<std::string_view, 3> kSharedWeightFuncs{"constant", "sigmoid", "joint"};

// clang-format off
inline constexpr std::array kSettings{
  Setting::whole("num_experts", &moer_routing::num_experts, 1, MOER_MAX_EXPERTS),
  Setting::whole("top_k", &moer_routing::top_k, 1, MOER_MAX_TOP_K),
  Setting::choice("scoring_func", &moer_routing::scoring_func, MOER_SCORING_SOFTMAX, kScoring)
      .adding(MOER_SCORING_SPARSEMIXER, MOER_SETTING_SPARSEMIXER),
  Setting::boolean("renormalize", &moer_routing::renormalize),
  Setting::number("renormalize_epsilon", &moer_routing::renormalize_epsilon, 1e-20F, 1,
                  "0, or a number from 1e-20 to 1").by_default(1e-20F)
      .adding(0, MOER_SETTING_ZERO_EPSILON),
  Setting::boolean("use_correction_bias", &moer_routing::use_correction_bias).by_default(0),
  Setting::whole("num_expert_group", &moer_routing::num_expert_group, 1,
                 MOER_MAX_EXPERTS).by_default(1),
  Setting::whole("topk_group", &moer_routing::topk_group, 1, MOER_MAX_EXPERTS).by_default(1),
  Setting::choice("group_score", &moer_routing::group_score, MOER_GROUP_SCORE_MAX,
                  kGroupScores).derived(),
  Setting::number("routed_scaling_factor", &moer_routing::routed_scaling_factor, FLT_TRUE_MIN, 1e4F,
                  "a number above 0, at most 1e4").by_default(1),
  Setting::number("logit_softcap", &moer_routing::logit_softcap, 1e-3F, 1e4F,
                  "0 for no cap, or a number from 1e-3 to 1e4").by_default(0),
  Setting::whole("num_fused_shared_experts", &moer_routing::num_fused_shared_experts, 0,
                 MOER_MAX_SHARED_EXPERTS).by_default(0),
  Setting::number("shared_expert_weight", &moer_routing::shared_expert_weight, -FLT_MAX, FLT_MAX,
                  "a finite number that f32 can hold").by_default(1),
  Setting::whole("num_physical_experts", &moer_routing::num_physical_experts, 1,
                 MOER_MAX_PHYSICAL_EXPERTS).derived(),
  Setting::choice("replica_choice", &moer_routing::replica_choice, MOER_REPLICA_ROW_MODULO,
                  kReplicaChoices).by_default(MOER_REPLICA_ROW_MODULO),
  Setting::whole("padding_id", &moer_routing::padding_id, -1, 0).by_default(-1),
  Setting::choice("bias_target", &moer_routing::bias_target, MOER_BIAS_ON_SCORES,
                  kBiasTargets).by_default(MOER_BIAS_ON_SCORES)
      .adding(MOER_BIAS_ON_LOGITS, MOER_SETTING_BIAS_ON_LOGITS),
  Setting::choice("shared_weight_func", &moer_routing::shared_weight_func,
                  MOER_SHARED_WEIGHT_CONSTANT, kSharedWeightFuncs)
      .by_default(MOER_SHARED_WEIGHT_CONSTANT)
      .adding(MOER_SHARED_WEIGHT_SIGMOID, MOER_SETTING_SHARED_SIGMOID)
      .adding(MOER_SHARED_WEIGHT_JOINT, MOER_SETTING_SHARED_JOINT),
  Setting::number("jitter_epsilon", &moer_routing::jitter_epsilon, 0, 1,
                  "a number from 0 to 1").derived().only_with(MOER_SETTING_SPARSEMIXER),
};
// clang-format on

static_assert(offsetof(moer_routing, reserved) ==
                      sizeof(uint64_t) + kSettings.size() * sizeof(int32_t) &&
                  sizeof(moer_routing) == offsetof(moer_routing, reserved) + sizeof(int32_t),
              "each field of moer_routing has a row");

constexpr size_t kSettingsOfAbi10 = 16;
static_assert(std::all_of(kSettings.begin() + kSettingsOfAbi10, kSettings.end(),
                          [](const Setting& setting) {
                            return setting.fallback == 0 &&
                                   (setting.additions[0].bit | setting.part_of) != 0;
                          }),
              "a later setting is off at 0, and has a bit by which a backend names it");

inline moer_routing routing_defaults() {
  auto routing = sized<moer_routing>();
  for (const Setting& setting : kSettings) setting.put(routing, setting.fallback);
  return routing;
}

// No backend serves it: it stands for a field or a choice of a later release.
constexpr moer_settings kLaterSetting = moer_settings{1} << 63;

// The bits that a backend must name to serve `routing`.
constexpr moer_settings settings_of(const moer_routing& routing) {
  moer_settings needed = MOER_SETTINGS_1_0 | (routing.reserved != 0 ? kLaterSetting : 0);
  for (const Setting& setting : kSettings) {
    const double value = setting.get(routing);
    needed |= setting.bit_for(value) | (value != 0 ? setting.part_of : 0);
    if (setting.type == Setting::Type::kChoice && value > setting.most) needed |= kLaterSetting;
  }
  return needed;
}

}  // namespace moe_router::kit
