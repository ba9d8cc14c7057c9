// What a backend serves, and the names of those bits.
#pragma once

#include <string>
#include <vector>

#include "moe_router/kit/contract.hpp"
#include "moe_router/kit/error.hpp"
#include "moe_router/kit/settings.hpp"

namespace moe_router::kit {

// Every optional tensor of ABI 1.0. It never grows, so a backend that is rebuilt on later headers
// claims nothing that it was not taught.
constexpr moer_uses kAllUses = (MOER_USE_I64_IDS << 1) - 1;

// The bit by which a backend names an operation. Route has none, since every backend serves it.
template <class Args>
constexpr moer_uses kOwnUse = Operation<Args>::kUse & ~kAllUses;

// List the bits one by one: the host refuses what is left out.
struct Served {
  moer_uses uses = 0;
  moer_settings settings = MOER_SETTINGS_1_0;

  friend constexpr Served operator|(Served a, Served b) {
    return {a.uses | b.uses, a.settings | b.settings};
  }
};

struct UseName {
  std::string_view name;
  moer_uses bits;
};

// The names in `uses:` that are not simply one of route's rows.
#define MOER_USE_NAME(name) \
  UseName{Operation<moer_##name##_args>::kUseName, Operation<moer_##name##_args>::kUse},
inline constexpr std::array kOtherUses{
    UseName{"gate_weight", MOER_USE_HIDDEN_STATES},
    UseName{"gate_bias", MOER_USE_HIDDEN_STATES},
    UseName{"i64_ids", MOER_USE_I64_IDS},
    UseName{"num_empty_blocks", MOER_USE_NUM_EMPTY_BLOCKS},
    UseName{"gate_in_place", MOER_USE_HIDDEN_STATES | MOER_USE_GATE_IN_PLACE},
    MOER_FOR_EACH_OPERATION(MOER_USE_NAME)};
#undef MOER_USE_NAME

// The bits for a name in `uses:`, or 0.
constexpr moer_uses use_named(std::string_view name) {
  for (const UseName& use : kOtherUses) {
    if (use.name == name) return use.bits;
  }
  for (const auto& row : kRouteTensors) {
    if (name == row.name) return row.use;
  }
  return 0;
}

// What this release knows. It is for hosts and tools: a backend that claimed it would be claiming
// whatever later releases add.
constexpr Served kKnown = [] {
  Served known{0, MOER_SETTINGS_1_0 | MOER_SETTING_EXACT_GATE};
  for (const auto& row : kRouteTensors) known.uses |= row.use;
  for (const UseName& use : kOtherUses) known.uses |= use.bits;
  for (const Setting& setting : kSettings) {
    for (const Setting::Addition& addition : setting.additions) known.settings |= addition.bit;
  }
  return known;
}();

// As the `uses:` list spells them.
inline std::vector<std::string> names_of_uses(moer_uses uses) {
  std::vector<std::string> names;
  for (const auto& row : kRouteTensors) {
    if ((uses & row.use) != 0 && use_named(row.name) == row.use) names.emplace_back(row.name);
  }
  for (const UseName& use : kOtherUses) {
    if ((uses & use.bits & ~MOER_USE_HIDDEN_STATES) != 0) names.emplace_back(use.name);
  }
  return names;
}

// The additions among `settings`, each as "key: value".
inline std::vector<std::string> names_of_settings(moer_settings settings) {
  std::vector<std::string> names;
  for (const Setting& setting : kSettings) {
    for (const auto& [value, bit] : setting.additions) {
      if ((settings & bit) == 0) continue;
      names.push_back(
          std::string(setting.key) + ": " +
          (setting.type == Setting::Type::kChoice
               ? std::string(setting.choices[static_cast<size_t>(value - setting.least)])
               : std::to_string(static_cast<int>(value))));
    }
  }
  if ((settings & MOER_SETTING_EXACT_GATE) != 0) names.emplace_back("exact_gate: true");
  return names;
}

// Throws MOER_UNSUPPORTED, with the names, unless all that is `wanted` is served.
inline void require_served(Served served, Served wanted) {
  const Served lacking{wanted.uses & ~served.uses, wanted.settings & ~served.settings};
  if (lacking.uses == 0 && lacking.settings == 0) return;
  std::string text;
  for (const auto& names : {names_of_uses(lacking.uses), names_of_settings(lacking.settings)}) {
    for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  }
  throw Error(MOER_UNSUPPORTED,
              "does not serve " + (text.empty() ? "a tensor or setting of a later release" : text));
}

}  // namespace moe_router::kit
