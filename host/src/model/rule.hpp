// How a family's router picks and weighs experts, in terms of its config's keys.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "model/keys.hpp"

namespace moe_router::model {

// One layer's routing settings.
struct Routing {
  int64_t num_experts;
  int64_t top_k;
  std::string_view scoring_func;
  bool renormalize;
  std::optional<double> renormalize_epsilon;
  bool use_correction_bias;
  std::string_view bias_target;
  double routed_scaling_factor;
  int64_t num_expert_group = 1;
  int64_t topk_group = 1;
  std::string_view group_score{};
  double logit_softcap = 0;
  int64_t num_joint_shared_experts = 0;
  std::optional<double> jitter_epsilon{};
  std::string_view note{};

  bool operator==(const Routing&) const = default;
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> as_text() const;
};

// Reads what a family's keys mean beyond the fields of Rule.
using Quirk = void (*)(const Keys& keys, Routing& routing);

struct Groups {
  Count count{"", 1};
  Count kept{"", 1};
  std::string_view score = "top2_sum";
};

struct Rule {
  Word scoring{};
  Flag renormalize{"", true};
  std::optional<double> epsilon{};
  Flag bias{"", false};
  std::string_view bias_target = "scores";
  Groups groups{};
  Number scale{"", 1};
  std::optional<double> scale_if_null{};  // none where the model fails on null
  bool ignores_topk_method = false;       // in every implementation, so any value is harmless
  Quirk quirk = nullptr;
};

Routing apply_rule(const Keys& keys, const Count& experts, const Count& top_k, const Rule& rule);

void bailing_scores(const Keys& keys, Routing& routing);
void cohere_softmax(const Keys& keys, Routing& routing);
void dbrx_norm(const Keys& keys, Routing& routing);
void deepseek_method(const Keys& keys, Routing& routing);
void deepseek_v2_method(const Keys& keys, Routing& routing);
void dots_vision_keys(const Keys& keys, Routing& routing);
void ernie_norm_floor(const Keys& keys, Routing& routing);
void ernie_summed_scores(const Keys& keys, Routing& routing);
void grok_softcap(const Keys& keys, Routing& routing);
void hunyuan_plain_top_k(const Keys& keys, Routing& routing);
void inkling_shared_experts(const Keys& keys, Routing& routing);
void intern_groups(const Keys& keys, Routing& routing);
void laguna_softcap(const Keys& keys, Routing& routing);
void llada_blocks(const Keys& keys, Routing& routing);
void longcat_zero_experts(const Keys& keys, Routing& routing);
void nemotron_shortcut(const Keys& keys, Routing& routing);
void olmo_weights(const Keys& keys, Routing& routing);
void phi_sparsemixer(const Keys& keys, Routing& routing);
void zaya_skip_expert(const Keys& keys, Routing& routing);

}  // namespace moe_router::model
