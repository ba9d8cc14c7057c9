#include "config/uses.hpp"

#include <fmt/format.h>

#include "config/config.hpp"
#include "config/yaml.hpp"
#include "moe_router/kit/served.hpp"

namespace moe_router {

moer_uses config::parse_use(std::string_view name, const std::string& where) {
  if (const moer_uses bit = kit::use_named(name); bit != 0) return bit;
  if (name == "logits") {
    refuse(where,
           "uses lists logits, which a call may always pass: leave it out, or write logits_out to "
           "receive the gate's logits");
  }
  if (name == "correction_bias") {
    refuse(where, "uses lists correction_bias, which routing.use_correction_bias decides");
  }
  refuse(where, fmt::format("uses lists {}, wanted any of {}", in_quotes(name),
                            joined(kit::names_of_uses(kit::kKnown.uses))));
}

}  // namespace moe_router
