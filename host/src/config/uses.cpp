#include "config/uses.hpp"

#include <fmt/format.h>

#include <array>

#include "config/config.hpp"
#include "config/yaml.hpp"

namespace moe_router {
namespace {

struct Use {
  std::string_view name;
  moer_uses bit;
  bool printed = true;
};

constexpr std::array kUses{
    Use{"hidden_states", MOER_USE_HIDDEN_STATES},
    Use{"gate_weight", MOER_USE_HIDDEN_STATES, false},
    Use{"gate_bias", MOER_USE_HIDDEN_STATES, false},
    Use{"expert_scale", MOER_USE_EXPERT_SCALE},
    Use{"forced_ids", MOER_USE_FORCED_IDS},
    Use{"token_ids", MOER_USE_TOKEN_TABLE},
    Use{"token_to_experts", MOER_USE_TOKEN_TABLE},
    Use{"logical_to_physical", MOER_USE_PLACEMENT},
    Use{"replica_count", MOER_USE_PLACEMENT},
    Use{"num_valid_tokens", MOER_USE_NUM_VALID_TOKENS},
    Use{"padding_mask", MOER_USE_PADDING_MASK},
    Use{"logical_ids", MOER_USE_LOGICAL_IDS},
    Use{"packed", MOER_USE_PACKED},
    Use{"expert_load", MOER_USE_EXPERT_LOAD},
    Use{"logits_out", MOER_USE_LOGITS_OUT},
    Use{"i64_ids", MOER_USE_I64_IDS},
};

}  // namespace

moer_uses config::parse_use(std::string_view name, const std::string& where) {
  for (const Use& use : kUses) {
    if (use.name == name) return use.bit;
  }
  if (name == "logits") {
    refuse(where,
           "uses lists logits, which a call may always pass: leave it out, or write logits_out to "
           "receive the gate's logits");
  }
  if (name == "correction_bias") {
    refuse(where, "uses lists correction_bias, which routing.use_correction_bias decides");
  }
  refuse(where, fmt::format("uses lists {}, wanted any of {}", in_quotes(name),
                            joined(uses_names(~moer_uses{0}))));
}

std::vector<std::string> uses_names(moer_uses uses) {
  std::vector<std::string> names;
  for (const Use& use : kUses) {
    if (use.printed && (uses & use.bit) != 0) names.emplace_back(use.name);
  }
  return names;
}

}  // namespace moe_router
