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
  int64_t num_expert_group;
  int64_t topk_group;
  std::string_view group_score;
  double routed_scaling_factor;
  double logit_softcap;

  bool operator==(const Routing&) const = default;
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> as_text() const;
};

// Reads what a family's keys mean beyond the fields of Rule.
using Quirk = void (*)(const Keys& keys, Routing& routing);

struct Groups {
  Count count{"", 1};
  Count kept{"", 1};
  std::string_view score = "top2_sum";
  std::optional<int64_t> count_if_null{};  // none where the model fails on null
};

struct Rule {
  Word scoring{};
  Flag renormalize{"", true};
  std::optional<double> epsilon{};
  Flag bias{"", false};
  Groups groups{};
  Number scale{"", 1};
  std::optional<double> scale_if_null{};  // none where the model fails on null
  Quirk quirk = nullptr;
};

Routing apply_rule(const Keys& keys, const Count& experts, const Count& top_k, const Rule& rule);

// Keys that the family's router never reads, though they ask for something else than it does.
std::vector<std::string> ignored_keys(const Keys& keys, const Routing& routing);

void cohere_softmax(const Keys& keys, Routing& routing);
void dbrx_norm(const Keys& keys, Routing& routing);
void deepseek_v2_method(const Keys& keys, Routing& routing);
void dots_vision_keys(const Keys& keys, Routing& routing);
void ernie_norm_floor(const Keys& keys, Routing& routing);
void laguna_softcap(const Keys& keys, Routing& routing);
void longcat_zero_experts(const Keys& keys, Routing& routing);
void zaya_skip_expert(const Keys& keys, Routing& routing);

}  // namespace moe_router::model
