#include "cases/settings.hpp"

#include <algorithm>
#include <array>

#include "cases/typical.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::conformance {
namespace {

struct Model {
  int32_t experts, top_k;
  moer_scoring_func scoring_func;
  bool bias, renormalize;
  float scale;
  int32_t groups = 1, kept = 1;
  moer_group_score group_score = MOER_GROUP_SCORE_UNSET;
};

constexpr std::array<Model, 15> kModels{{
    {256, 8, MOER_SCORING_SIGMOID, true, true, 2.5F, 8, 4,
     MOER_GROUP_SCORE_TOP2_SUM},                                                   // DeepSeek-V3
    {160, 6, MOER_SCORING_SOFTMAX, false, false, 16, 8, 3, MOER_GROUP_SCORE_MAX},  // DeepSeek-V2
    {256, 6, MOER_SCORING_SQRTSOFTPLUS, true, true, 1.5F},  // DeepSeek-V4-Flash
    {256, 8, MOER_SCORING_SIGMOID, true, true, 1},          // MiniMax-M2
    {384, 8, MOER_SCORING_SIGMOID, true, true, 2.827F},     // Kimi-K2
    {64, 4, MOER_SCORING_SIGMOID, true, true, 1.8F},        // GLM-4.7-Flash
    {128, 8, MOER_SCORING_SIGMOID, true, true, 2.826F},     // Trinity-Nano
    {512, 22, MOER_SCORING_SIGMOID, true, true, 5},         // Nemotron-3-Super
    {128, 1, MOER_SCORING_SIGMOID, false, false, 1},        // Llama-4-Maverick
    {128, 8, MOER_SCORING_SOFTMAX, false, true, 1},         // Qwen3-30B-A3B
    {512, 10, MOER_SCORING_SOFTMAX, false, true, 1},        // Qwen3-Next
    {60, 4, MOER_SCORING_SOFTMAX, false, false, 1},         // Qwen1.5-MoE
    {8, 2, MOER_SCORING_SOFTMAX, false, true, 1},           // Mixtral-8x7B
    {32, 4, MOER_SCORING_SOFTMAX, false, true, 1},          // gpt-oss-20b
    {64, 6, MOER_SCORING_SOFTMAX, true, true, 1},           // ERNIE-4.5-21B
}};

// From 1 to `limit`; half of the time at or beside a multiple of a vector's width.
int32_t random_size(Random& random, int64_t limit) {
  if (random.percent(50)) return static_cast<int32_t>(random.up_to(limit));
  int64_t size = random.one_of({4, 8, 16, 32, 64});
  if (limit > 64) size *= random.one_of({1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 32, 64});
  size += random.one_of({-1, 0, 0, 1});
  return static_cast<int32_t>(std::min(size, limit));
}

Model random_model(Random& random) {
  Model model{};
  model.groups = model.kept = 1;
  model.experts = random_size(random, MOER_MAX_EXPERTS);
  if (random.percent(45)) {
    model.groups = random.one_of({2, 3, 4, 8, 8, random_size(random, 64), model.experts});
    const int64_t largest = MOER_MAX_EXPERTS / model.groups;
    model.experts =
        model.groups *
        random_size(random, random.percent(85) ? std::min<int64_t>(largest, 70) : largest);
    model.kept = static_cast<int32_t>(
        random.one_of({random.between(1, model.groups), random.up_to(model.groups)}));
  }
  if (model.groups > 1 || random.percent(10)) {
    model.group_score = random.one_of({MOER_GROUP_SCORE_MAX, MOER_GROUP_SCORE_TOP2_SUM});
  }
  const int32_t most = std::min(MOER_MAX_TOP_K, model.experts / model.groups * model.kept);
  model.top_k = random_size(random, random.percent(50) ? std::min(most, 10) : most);
  model.scoring_func =
      random.one_of({MOER_SCORING_SOFTMAX, MOER_SCORING_SOFTMAX, MOER_SCORING_SIGMOID,
                     MOER_SCORING_SIGMOID, MOER_SCORING_SQRTSOFTPLUS, MOER_SCORING_NONE});
  model.bias = random.percent(55);
  model.renormalize = random.percent(60);
  model.scale = random.one_of({1.0F, 1.0F, 2.5F, 0.1F + random.uniform(), 1e4F, 1e-30F});
  return model;
}

void add_rare_settings(Random& random, moer_routing& routing) {
  if (random.percent(15)) routing.renormalize_epsilon = random.one_of({1e-12F, 1e-6F, 0.01F, 1.0F});
  if (random.percent(12)) routing.logit_softcap = random.one_of({1e-3F, 1.0F, 5.0F, 30.0F, 1e4F});
  if (random.percent(20)) {
    routing.num_fused_shared_experts =
        random.one_of({1, 1, 2, random_size(random, MOER_MAX_SHARED_EXPERTS)});
    routing.shared_expert_weight =
        random.one_of({1.0F, 0.4F, random.normal(), 0.0F, -0.0F, 1e-42F, kit::kLowest});
  }
  if (random.percent(30)) {
    const int64_t most = random.percent(4) ? MOER_MAX_PHYSICAL_EXPERTS
                                           : MOER_MAX_PACKED_IDS - routing.num_fused_shared_experts;
    const int64_t usual = routing.num_experts + random.up_to(routing.num_experts);
    routing.num_physical_experts = static_cast<int32_t>(random.percent(15) ? most : usual);
  }
  if (random.percent(40)) routing.replica_choice = MOER_REPLICA_ROW_HASH;
  if (random.percent(25)) routing.padding_id = 0;
}

void make_sparsemixer(Random& random, moer_routing& routing) {
  routing.scoring_func = MOER_SCORING_SPARSEMIXER;
  routing.jitter_epsilon =
      random.one_of({0.01F, 0.01F, 0.0F, 0.125F, 0.5F, 1.0F, random.uniform()});
  routing.num_experts = std::max(2, random.percent(30) ? 16 : routing.num_experts);
  routing.num_physical_experts = std::max(routing.num_physical_experts, routing.num_experts);
  routing.top_k = 2;
  routing.num_expert_group = routing.topk_group = 1;
  routing.use_correction_bias = routing.renormalize = 0;
  routing.logit_softcap = 0;
}

void add_shared_columns(Random& random, moer_routing& routing, moer_shared_weight_func func) {
  routing.shared_weight_func = func;
  if (routing.num_fused_shared_experts == 0) {
    routing.num_fused_shared_experts =
        random.one_of({1, 1, 2, random_size(random, MOER_MAX_SHARED_EXPERTS)});
  }
  if (func != MOER_SHARED_WEIGHT_JOINT) return;
  routing.scoring_func = MOER_SCORING_SIGMOID;
  routing.renormalize = 1;
  routing.shared_expert_weight = 1;
}

// Each rule changes the other settings as far as it needs to.
void add_later_rules(Random& random, moer_routing& routing, moer_settings allowed) {
  const auto wants = [&](moer_settings rule, int chance) {
    return random.percent(chance) && (allowed & rule) != 0;
  };
  const bool mixes = wants(MOER_SETTING_SPARSEMIXER, 20);
  if (mixes) make_sparsemixer(random, routing);
  if (!mixes && wants(MOER_SETTING_SHARED_JOINT, 25)) {
    add_shared_columns(random, routing, MOER_SHARED_WEIGHT_JOINT);
  } else if (wants(MOER_SETTING_SHARED_SIGMOID, 30)) {
    add_shared_columns(random, routing, MOER_SHARED_WEIGHT_SIGMOID);
  }
  if (!mixes && wants(MOER_SETTING_BIAS_ON_LOGITS, 35)) {
    routing.bias_target = MOER_BIAS_ON_LOGITS;
    routing.use_correction_bias = 1;
  }
  if (wants(MOER_SETTING_ZERO_EPSILON, 40)) routing.renormalize_epsilon = 0;
}

}  // namespace

moer_routing random_settings(Random& random, moer_settings allowed) {
  const bool real = random.percent(40);
  const Model model = real ? kModels[random.between(0, kModels.size() - 1)] : random_model(random);
  moer_routing routing = plain_routing(model.experts, model.top_k, model.scoring_func);
  routing.renormalize = model.renormalize ? 1 : 0;
  routing.use_correction_bias = model.bias ? 1 : 0;
  routing.num_expert_group = model.groups;
  routing.topk_group = model.kept;
  routing.group_score = model.group_score;
  routing.routed_scaling_factor = model.scale;
  if (!real || random.percent(50)) add_rare_settings(random, routing);
  if (allowed != MOER_SETTINGS_1_0 && random.percent(45)) add_later_rules(random, routing, allowed);
  return routing;
}

}  // namespace moe_router::conformance
