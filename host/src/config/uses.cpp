#include "config/uses.hpp"

#include <fmt/format.h>

#include "config/config.hpp"
#include "config/yaml.hpp"
#include "moe_router/kit/served.hpp"

namespace moe_router {

moer_uses config::parse_use(std::string_view name, const std::string& where) {
  if (const moer_uses bit = kit::use_named(name); bit != 0) return bit;
  if (name == "logits") {
    refuse_at(
        where,
        "uses lists logits, which a call may always pass: leave it out, or write logits_out to "
        "receive the gate's logits");
  }
  if (name == "correction_bias") {
    refuse_at(where, "uses lists correction_bias, which routing.use_correction_bias decides");
  }
  refuse_at(where, fmt::format("uses lists {}, wanted any of {}", in_quotes(name),
                               joined(kit::names_of_uses(kit::kKnown.uses))));
}

void config::check_uses(moer_uses uses, const moer_routing& routing) {
  const auto may_be_passed = [&](std::string_view name) {
    return name == "correction_bias" ? routing.use_correction_bias != 0
                                     : (kit::use_named(name) & uses) != 0;
  };
  for (const auto& row : kit::kRouteTensors) {
    // ABI 1.0 took such lists.
    const bool listed = (row.use & uses & ~kit::kAllUses) != 0;
    if (!listed || row.needs[0].empty() || std::ranges::any_of(row.needs, may_be_passed)) continue;
    const std::string needed = row.needs[0] == "correction_bias"
                                   ? "routing.use_correction_bias: true"
                                   : fmt::format("{}{}{} in uses too", row.needs[0],
                                                 row.needs[1].empty() ? "" : " or ", row.needs[1]);
    throw Error(MOER_INVALID_ARGUMENT,
                fmt::format("uses lists {}, which needs {}", row.name, needed));
  }
}

}  // namespace moe_router
