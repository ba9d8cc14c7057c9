#include "model/rule.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace moe_router::model {
namespace {

std::string_view scoring_func(const Keys& keys, const Word& setting) {
  const std::string_view name = keys.word(setting);
  for (const std::string_view known : {"softmax", "sigmoid", "sqrtsoftplus"}) {
    if (name == known) return known;
  }
  keys.reject(setting.keys,
              "which moe-router can't express: wanted softmax, sigmoid or sqrtsoftplus",
              MOER_UNSUPPORTED);
}

// transformers ignores these keys, but the code that some publishers ship with a model obeys them.
// A config that disagrees with its family was written for such code, so neither answer is safe.
void refuse_another_rule(const Keys& keys, const Routing& routing) {
  for (const auto key :
       split_names("scoring_func score_func score_function moe_router_activation_func "
                   "moe_router_activation")) {
    if (keys.has(key) && keys.word({key}) != routing.scoring_func) {
      keys.reject(key, fmt::format("but this family's router uses {}", routing.scoring_func),
                  MOER_UNSUPPORTED);
    }
  }
  for (const auto key : split_names("use_routing_bias moe_router_enable_expert_bias "
                                    "use_moe_router_bias")) {
    if (keys.has(key) && keys.flag({key}) != routing.use_correction_bias) {
      keys.reject(key,
                  fmt::format("but this family's router has {} correction bias",
                              routing.use_correction_bias ? "a" : "no"),
                  MOER_UNSUPPORTED);
    }
  }
  if (routing.use_correction_bias && keys.has("topk_method") &&
      keys.word({"topk_method"}).ends_with("greedy")) {
    keys.reject("topk_method", "but this family's router uses noaux_tc", MOER_UNSUPPORTED);
  }
}

}  // namespace

std::vector<std::pair<std::string, std::string>> Routing::as_text() const {
  std::vector<std::pair<std::string, std::string>> text;
  const auto add = [&](const char* key, auto value) {
    text.emplace_back(key, fmt::format("{}", value));
  };
  add("num_experts", num_experts);
  add("top_k", top_k);
  add("scoring_func", scoring_func);
  add("renormalize", renormalize);
  if (renormalize_epsilon) add("renormalize_epsilon", *renormalize_epsilon);
  add("use_correction_bias", use_correction_bias);
  if (num_expert_group != 1) {
    add("num_expert_group", num_expert_group);
    add("topk_group", topk_group);
    add("group_score", group_score);
  }
  add("routed_scaling_factor", routed_scaling_factor);
  if (logit_softcap != 0) add("logit_softcap", logit_softcap);
  return text;
}

Routing apply_rule(const Keys& keys, const Count& experts, const Count& top_k, const Rule& rule) {
  const int64_t groups = keys.count(rule.groups.count, rule.groups.count_if_null);
  Routing routing{.num_experts = keys.count(experts),
                  .top_k = keys.count(top_k),
                  .scoring_func = scoring_func(keys, rule.scoring),
                  .renormalize = keys.flag(rule.renormalize),
                  .renormalize_epsilon = rule.epsilon,
                  .use_correction_bias = keys.flag(rule.bias),
                  .num_expert_group = groups,
                  .topk_group = groups == 1 ? 1 : keys.count(rule.groups.kept),
                  .group_score = rule.groups.score,
                  .routed_scaling_factor = keys.number(rule.scale, rule.scale_if_null),
                  .logit_softcap = 0};
  if (rule.quirk != nullptr) rule.quirk(keys, routing);
  refuse_another_rule(keys, routing);
  return routing;
}

std::vector<std::string> ignored_keys(const Keys& keys, const Routing& routing) {
  std::vector<std::string> notes;
  for (const auto key : split_names("norm_topk_prob route_norm norm_expert_weight")) {
    if (keys.has(key) && keys.flag({key}) != routing.renormalize) {
      notes.push_back(fmt::format("{} has no effect: in transformers this router {} renormalizes",
                                  key, routing.renormalize ? "always" : "never"));
    }
  }
  return notes;
}

// Its softmax runs over the picked logits alone, whatever norm_topk_prob says.
void cohere_softmax(const Keys&, Routing& routing) {
  routing.renormalize |= routing.scoring_func == "softmax";
}

void dbrx_norm(const Keys& keys, Routing& routing) {
  const Number order{"ffn_config.moe_normalize_expert_weights", 1};
  if (keys.number(order, 1) != 1) {
    keys.reject(order.keys, "a norm that moe-router can't express: wanted 1 or null",
                MOER_UNSUPPORTED);
  }
  routing.renormalize = keys.number(order, 0) == 1;
}

void deepseek_v2_method(const Keys& keys, Routing& routing) {
  const std::string_view method = keys.word({"topk_method", "greedy"});
  if (method == "greedy") return;
  if (method != "group_limited_greedy") {
    keys.reject("topk_method", "wanted greedy or group_limited_greedy", MOER_UNSUPPORTED);
  }
  routing.num_expert_group = keys.count({"n_group", 1});
  routing.topk_group = keys.count({"topk_group", 1});
  routing.group_score = "max";
}

void dots_vision_keys(const Keys& keys, Routing& routing) {
  routing.routed_scaling_factor = keys.number(
      {keys.has("router_scaling_factor") ? "router_scaling_factor" : "router_scale", 1});
  routing.top_k = std::min(routing.top_k, routing.num_experts);
}

// It divides by max(sum, moe_norm_min). A floor this low is met only if a bias picks nothing but
// experts with next to no probability.
void ernie_norm_floor(const Keys& keys, Routing&) {
  if (keys.number({"moe_norm_min", 0}) > 1e-9) {
    keys.reject("moe_norm_min", "a floor under the sum that moe-router can't express",
                MOER_UNSUPPORTED);
  }
}

void laguna_softcap(const Keys& keys, Routing& routing) {
  routing.logit_softcap = std::max(keys.number({"moe_router_logit_softcapping", 0}), 0.0);
}

void longcat_zero_experts(const Keys& keys, Routing& routing) {
  routing.num_experts += keys.count({"zero_expert_num", 256});
}

// One more expert, the last, stands for skipping the layer.
void zaya_skip_expert(const Keys&, Routing& routing) { ++routing.num_experts; }

}  // namespace moe_router::model
