// Each row follows the family's MTP model in vLLM or SGLang.
#include "model/drafts.hpp"

#include <algorithm>

namespace moe_router::model {
namespace {

LayerKinds all_scored(const Keys&, int64_t, int64_t count) {
  return LayerKinds(count, LayerKind::kScored);
}

LayerKinds all_dense(const Keys&, int64_t, int64_t count) {
  return LayerKinds(count, LayerKind::kDense);
}

LayerKinds gigachat_drafts(const Keys& keys, int64_t, int64_t count) {
  return if_enabled(keys, count, {"nextn_is_sparse"});
}

// A DSpark draft has a layer for each layer that it reads, whatever `count`'s key says.
LayerKinds deepseek_v4_drafts(const Keys& keys, int64_t first, int64_t count) {
  constexpr std::string_view kTargets = "dspark_target_layer_ids";
  const int64_t stages = keys.is_off(kTargets) ? count : std::ssize(keys.counts(kTargets));
  return all_scored(keys, first, layer_count(keys, {"n_mtp_layers", stages}, stages));
}

// One draft step is a pattern of layers, such as attention and then experts.
LayerKinds nemotron_drafts(const Keys& keys, int64_t, int64_t count) {
  if (count == 0) return {};
  return nemotron_pattern(keys, "mtp_layers_block_type", {"mtp_hybrid_override_pattern", "*E"});
}

// Step's list of layers with experts may go on into the drafts.
LayerKinds step_drafts(const Keys& keys, int64_t first, int64_t count) {
  constexpr std::string_view kTypes = "mtp_mlp_layer_types";
  if (keys.has(kTypes)) return from_types(keys, kTypes, count);
  const std::optional<LayerKinds> all = enumerated(keys, first + count);
  return all ? LayerKinds(all->begin() + first, all->end()) : all_dense(keys, first, count);
}

constexpr Count next_n(int64_t otherwise) {
  return {"num_nextn_predict_layers num_mtp_layers", otherwise};
}
constexpr Count qwen_count(int64_t otherwise) {
  return {"mtp_num_hidden_layers num_nextn_predict_layers num_mtp_layers", otherwise};
}
constexpr std::string_view kOwnStack = "mtp.layers.{}";

constexpr Drafts kNone{"", {"", 0}, all_dense};
constexpr Drafts kDrafts[] = {
    {"bailing_hybrid deepseek_v3 glm4_moe", next_n(1), all_scored},
    {"axk1 bailing_moe bailing_moe_v2 deepseek_v32 ernie5_5_moe glm4_moe_lite glm4v_moe_text "
     "glm5_next_text glm_moe_dsa hy_v3 kimi_k2 kimi_linear pangu_ultra_moe param2moe sarvam_mla "
     "sarvam_moe xing4_0",
     next_n(0), all_scored},
    {"deepseek_v4 deepseek_v41_text", next_n(1), deepseek_v4_drafts, "mtp.{}",
     "dspark_n_routed_experts", "dspark_num_experts_per_tok"},
    {"dots3_note_text ernie4_5_moe exaone_moe inkling_text longcat_flash mimo_v2_flash", next_n(0),
     all_dense},
    {"gigachat3_5", next_n(0), gigachat_drafts},
    {"hy_v4 hy_v4_vl_text", next_n(1), all_scored, "mtp_layers.{}"},
    {"mellum qwen3_moe", next_n(0), all_scored, kOwnStack},
    {"minimax_m3_vl_text", {"num_mtp_modules", 0}, all_scored, "mtp.layers.{}.transformer_layer"},
    {"nemotron4_text", next_n(1), all_scored, "mtp.layers.{}.block"},
    {"nemotron_h", next_n(0), nemotron_drafts, kOwnStack},
    {"interns2_mobius_text qwen4_moe_text qwen4_text", qwen_count(0), all_scored, kOwnStack},
    {"qwen3_5_moe_text qwen3_next qwen4_exp_text", qwen_count(1), all_scored, kOwnStack},
    {"step3p5 step5", next_n(0), step_drafts},
};

}  // namespace

const Drafts& drafts_of(std::string_view model_type) {
  for (const Drafts& drafts : kDrafts) {
    if (std::ranges::count(split(drafts.model_types), model_type) != 0) return drafts;
  }
  return kNone;
}

LayerKinds draft_kinds(const Keys& keys, const Drafts& drafts, int64_t first) {
  return drafts.rule(keys, first, layer_count(keys, drafts.count, 0));
}

}  // namespace moe_router::model
