#include "model/unread.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "text/text.hpp"

namespace moe_router::model {
namespace {

constexpr size_t kMostNotes = 32;

bool looks_like_routing(std::string_view key) {
  // Such keys size, train or place the experts, say which layers have any, or are attention's.
  constexpr std::string_view kOtherMatters =
      "intermediate hidden _dim _size latent share dtype fp32 loss aux_ output_ jitter dropout "
      "parallel implementation layer_freq index sparse_ mtp nextn dspark use_grouped_topk "
      "zero_expert_type residual swiglu layer_step";
  return (key == "n_group" ||
          holds_any(key, split("expert rout moe topk multi_gate scoring_func"))) &&
         !holds_any(key, split(kOtherMatters));
}

// Other families' names for a setting, and the value that it has here.
struct Synonyms {
  std::string_view setting;
  std::string_view keys;
  double value;
};

std::vector<Synonyms> synonyms_in(const Keys& keys, const Routing& routing) {
  // To keep every group is to have none, so such keys agree with one group.
  const std::optional<double> stated = keys.if_number("n_group");
  const bool keeps_all =
      routing.num_expert_group == 1 && stated && stated == keys.if_number("topk_group");
  return {
      {"num_experts", "num_experts num_local_experts n_routed_experts moe_num_experts",
       static_cast<double>(routing.num_experts)},
      {"top_k",
       "num_experts_per_tok num_experts_per_token experts_per_token moe_topk moe_top_k moe_k",
       static_cast<double>(routing.top_k)},
      {"routed_scaling_factor",
       "routed_scaling_factor route_scale router_scaling_factor moe_router_scaling_factor",
       routing.routed_scaling_factor},
      {"logit_softcap", "router_logit_softcapping moe_router_logit_softcapping",
       routing.logit_softcap},
      {"num_expert_group", "n_group num_expert_group num_expert_groups",
       keeps_all ? *stated : static_cast<double>(routing.num_expert_group)},
      {"topk_group", "topk_group num_limited_groups",
       keeps_all ? *stated : static_cast<double>(routing.topk_group)},
  };
}

// The same for flags. Here a key that is off may ask for another routing too.
struct Switch {
  std::string_view setting;
  std::string_view keys;
  bool on;
};

std::vector<Switch> switches_of(const Routing& routing) {
  return {
      {"renormalize",
       "norm_topk_prob route_norm norm_expert_weight moe_renormalize norm_after_topk renormalize",
       routing.renormalize},
      {"use_correction_bias", "use_expert_bias router_enable_expert_bias",
       routing.use_correction_bias},
  };
}

}  // namespace

// transformers ignores these keys, but the code that some publishers ship with a model obeys them.
// A config that disagrees with its family was written for such code, so neither answer is safe.
void refuse_another_rule(const Keys& keys, const Routing& routing) {
  for (const auto key : split("scoring_func score_func score_function moe_router_activation_func "
                              "moe_router_activation")) {
    if (routing.scoring_func != "none" && keys.has(key) &&
        keys.word({key}) != routing.scoring_func) {
      keys.reject(key, fmt::format("but this family's router uses {}", routing.scoring_func),
                  MOER_UNSUPPORTED);
    }
  }
  for (const auto key : split("use_routing_bias moe_router_enable_expert_bias "
                              "use_moe_router_bias")) {
    if (keys.has(key) && keys.flag({key}) != routing.use_correction_bias) {
      keys.reject(key,
                  fmt::format("but this family's router has {} correction bias",
                              routing.use_correction_bias ? "a" : "no"),
                  MOER_UNSUPPORTED);
    }
  }
}

void refuse_another_method(const Keys& keys, const Routing& routing) {
  if (routing.use_correction_bias && keys.has("topk_method") &&
      keys.word({"topk_method"}).ends_with("greedy")) {
    keys.reject("topk_method", "but this family's router uses noaux_tc", MOER_UNSUPPORTED);
  }
}

std::vector<std::string> unread_keys(const Keys& keys, const Routing& routing) {
  std::vector<std::string> unread = keys.unread();
  // Whether `key` is among them. It is then dealt with.
  const auto take = [&](std::string_view key) { return std::erase(unread, key) != 0; };
  std::vector<std::string> notes;
  const auto note = [&](std::string_view key, std::string_view setting, auto value) {
    notes.push_back(fmt::format("{} has no effect: this family doesn't read it, and {} is {}", key,
                                setting, value));
  };
  for (const auto& [setting, names, on] : switches_of(routing)) {
    for (const auto key : split(names)) {
      if (take(key) && keys.is_off(key) == on) note(key, setting, on);
    }
  }
  for (const auto& [setting, names, value] : synonyms_in(keys, routing)) {
    for (const auto key : split(names)) {
      if (take(key) && keys.if_number(key) != value) note(key, setting, value);
    }
  }
  if (take("use_grouped_topk") && keys.is_off("use_grouped_topk") && routing.num_expert_group > 1) {
    note("use_grouped_topk", "num_expert_group", routing.num_expert_group);
  }
  // The engines build a correction bias only for noaux_tc. A greedy method has been dealt with.
  if (routing.use_correction_bias && keys.is_word("topk_method")) {
    const std::string_view method = keys.word({"topk_method"});
    if (method != "noaux_tc" && !method.ends_with("greedy")) {
      note("topk_method", "use_correction_bias", true);
    }
  }
  // These values ask for a plain top-k.
  for (const auto& [key, plain] : {std::pair{"topk_method", "greedy"}, {"router_type", "topN"}}) {
    if (keys.is_word(key) && keys.word({key}) == plain) take(key);
  }
  for (const std::string& key : unread) {
    if (!looks_like_routing(key) || notes.size() == kMostNotes || keys.is_off(key)) continue;
    if (keys.is_word(key) && keys.word({key}) == routing.scoring_func) continue;
    notes.push_back(
        fmt::format("{} has no effect: this family's router doesn't read it", in_quotes(key)));
  }
  return notes;
}

std::vector<std::string> keys_passed_over(const Keys& other, const Keys& keys) {
  std::vector<std::string> notes;
  for (const std::string& key : other.names_unlike(keys)) {
    if (!looks_like_routing(key) || notes.size() == kMostNotes) continue;
    notes.push_back(fmt::format("{} has no effect: the settings come from {}",
                                in_quotes(other.path() + key),
                                keys.path().empty() ? "the top level" : keys.path() + "*"));
  }
  return notes;
}

}  // namespace moe_router::model
