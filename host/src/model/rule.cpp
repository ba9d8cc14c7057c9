#include "model/rule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "model/unread.hpp"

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

// A null or 0 in either key stands for one group.
void read_groups(const Keys& keys, const Groups& groups, Routing& routing) {
  const int64_t count = keys.count(groups.count, 0);
  const int64_t kept = keys.count(groups.kept, 0);
  if (count == 0 || count == 1 || kept == 0) return;
  routing.num_expert_group = count;
  routing.topk_group = kept;
  routing.group_score = groups.score;
}

// `key` gives the p of the p-norm that divides the weights, or null for none.
bool divides_by_sum(const Keys& keys, std::string_view key) {
  if (keys.number({key, 1}, 1) != 1) {
    keys.reject(key, "a norm that moe-router can't express: wanted 1 or null", MOER_UNSUPPORTED);
  }
  return keys.number({key, 1}, 0) == 1;
}

constexpr Groups kDeepSeekGroups{{"n_group", 1}, {"topk_group", 1}, "max"};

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
  if (renormalize_epsilon && (renormalize || *renormalize_epsilon != 0))
    add("renormalize_epsilon", *renormalize_epsilon);
  add("use_correction_bias", use_correction_bias);
  if (num_expert_group != 1) {
    add("num_expert_group", num_expert_group);
    add("topk_group", topk_group);
    add("group_score", group_score);
  }
  add("routed_scaling_factor", routed_scaling_factor);
  if (logit_softcap != 0) add("logit_softcap", logit_softcap);
  if (bias_target != "scores") add("bias_target", bias_target);
  if (num_joint_shared_experts != 0) {
    add("num_fused_shared_experts", num_joint_shared_experts);
    add("shared_weight_func", "joint");
  }
  if (jitter_epsilon) add("jitter_epsilon", *jitter_epsilon);
  return text;
}

Routing apply_rule(const Keys& keys, const Count& experts, const Count& top_k, const Rule& rule) {
  Routing routing{.num_experts = keys.count(experts),
                  .top_k = keys.count(top_k),
                  .scoring_func = scoring_func(keys, rule.scoring),
                  .renormalize = keys.flag(rule.renormalize),
                  .renormalize_epsilon = rule.epsilon,
                  .use_correction_bias = keys.flag(rule.bias),
                  .bias_target = rule.bias_target,
                  .routed_scaling_factor = keys.number(rule.scale, rule.scale_if_null)};
  read_groups(keys, rule.groups, routing);
  if (rule.quirk != nullptr) rule.quirk(keys, routing);
  refuse_another_rule(keys, routing);
  if (!rule.ignores_topk_method) refuse_another_method(keys, routing);
  return routing;
}

void bailing_scores(const Keys& keys, Routing& routing) {
  if (keys.has("score_function")) {
    routing.scoring_func = scoring_func(keys, {"score_function"});
  } else if (routing.use_correction_bias) {
    routing.scoring_func = "sigmoid";
  }
  if (routing.num_expert_group > 1 && !routing.use_correction_bias) routing.group_score = "max";
}

// Its softmax runs over the picked logits alone, whatever norm_topk_prob says.
void cohere_softmax(const Keys&, Routing& routing) {
  routing.renormalize |= routing.scoring_func == "softmax";
}

void dbrx_norm(const Keys& keys, Routing& routing) {
  routing.renormalize = divides_by_sum(keys, "ffn_config.moe_normalize_expert_weights");
}

void deepseek_method(const Keys& keys, Routing& routing) {
  const std::string_view method = keys.has("topk_method") ? keys.word({"topk_method"}) : "greedy";
  if (method == "noaux_tc") {
    routing.use_correction_bias = true;
    read_groups(keys, {kDeepSeekGroups.count, kDeepSeekGroups.kept}, routing);
  } else if (method != "greedy" && method != "gready") {  // as its config class spells the default
    deepseek_v2_method(keys, routing);
  }
}

void deepseek_v2_method(const Keys& keys, Routing& routing) {
  const std::string_view method = keys.word({"topk_method", "greedy"});
  if (method == "greedy") return;
  if (method != "group_limited_greedy") {
    keys.reject("topk_method", "wanted greedy or group_limited_greedy", MOER_UNSUPPORTED);
  }
  read_groups(keys, kDeepSeekGroups, routing);
}

void dots_vision_keys(const Keys& keys, Routing& routing) {
  routing.routed_scaling_factor = keys.number({"router_scaling_factor router_scale", 1}, 1);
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

void ernie_summed_scores(const Keys&, Routing& routing) {
  routing.scoring_func = "none";
  routing.note = "its score is the sum of two gates' sigmoids: bring that sum as the logits";
}

// SGLang's cap is 30, whatever the key says. That is the key's value in the published configs.
void grok_softcap(const Keys& keys, Routing& routing) {
  routing.logit_softcap = std::max(keys.number({"router_logit_softcapping", 30}, 30), 0.0);
}

// One of the publisher's two routers obeys these keys, and the other ignores them.
void hunyuan_plain_top_k(const Keys& keys, Routing&) {
  for (const Flag& plain : {Flag{"norm_topk_prob", true}, Flag{"group_limited_greedy", false},
                            Flag{"moe_drop_tokens", false}}) {
    if (keys.flag(plain) == plain.otherwise) continue;
    keys.reject(plain.keys, "which only some of this family's implementations obey",
                MOER_UNSUPPORTED);
  }
}

void inkling_shared_experts(const Keys& keys, Routing& routing) {
  if (!keys.flag({"shared_expert_sink", true})) return;
  routing.num_joint_shared_experts = keys.count({"n_shared_experts", 2}, 0);
  if (routing.num_joint_shared_experts != 0 &&
      (routing.scoring_func != "sigmoid" || !routing.renormalize)) {
    keys.fail(
        "moe-router weighs Inkling's shared experts only with a gate_activation of sigmoid "
        "and with norm_after_topk",
        MOER_UNSUPPORTED);
  }
}

void intern_groups(const Keys& keys, Routing&) {
  if (keys.count({"router_n_groups", -1}, -1) > 1) {
    keys.reject("router_n_groups",
                "so this model picks the same number of experts in each group, which moe-router "
                "can't express",
                MOER_UNSUPPORTED);
  }
}

void laguna_softcap(const Keys& keys, Routing& routing) {
  routing.logit_softcap = std::max(keys.number({"moe_router_logit_softcapping", 0}), 0.0);
}

void llada_blocks(const Keys& keys, Routing& routing) {
  if (keys.has("expert_capacity")) {
    keys.reject("expert_capacity",
                "so a block of tokens shares a set of experts, which moe-router can't express",
                MOER_UNSUPPORTED);
  }
  bailing_scores(keys, routing);
}

void longcat_zero_experts(const Keys& keys, Routing& routing) {
  routing.num_experts += keys.count({"zero_expert_num", 256});
}

void nemotron_shortcut(const Keys& keys, Routing& routing) {
  const Word space{"moe_router_bias_space", "score"};
  if (keys.word(space) == "logit") {
    routing.bias_target = "logits";
  } else if (keys.word(space) != "score") {
    keys.reject(space.keys, "wanted score or logit", MOER_UNSUPPORTED);
  }
  routing.renormalize = routing.top_k > 1;
}

void olmo_weights(const Keys& keys, Routing& routing) {
  routing.renormalize = divides_by_sum(keys, "normalize_expert_weights");
  const auto picks = static_cast<double>(routing.top_k);
  if (keys.flag({"restore_weight_scale", true})) routing.routed_scaling_factor = picks;
  constexpr std::string_view kTrainedPicks = "original_num_experts_per_tok";
  if (keys.has(kTrainedPicks) && picks > 0) {
    const auto trained = static_cast<double>(keys.count({kTrainedPicks}));
    if (trained < 1) keys.reject(kTrainedPicks, "wanted 1 or more");
    routing.routed_scaling_factor *= std::sqrt(trained / picks);
  }
  constexpr std::string_view kPool = "emo_eval_document_expert_pool";
  if (keys.has(kPool) && keys.count({kPool}) < routing.num_experts) {
    keys.reject(kPool, "so a document shares a set of experts, which moe-router can't express",
                MOER_UNSUPPORTED);
  }
  if (routing.scoring_func == "sigmoid") {
    routing.note = "the model adds 1e-7 to each sigmoid, and these weights leave that out";
  }
}

void phi_sparsemixer(const Keys& keys, Routing& routing) {
  routing.scoring_func = "sparsemixer";
  routing.jitter_epsilon = keys.number({"router_jitter_noise", 0.01});
}

// One more expert, the last, stands for skipping the layer.
void zaya_skip_expert(const Keys&, Routing& routing) { ++routing.num_experts; }

}  // namespace moe_router::model
