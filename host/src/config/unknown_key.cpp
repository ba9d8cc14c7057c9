#include "config/unknown_key.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "config/routing_table.hpp"
#include "config/settings.hpp"
#include "text/text.hpp"

namespace moe_router::config {
namespace {

struct OtherNames {
  std::string_view key;
  std::string_view names;  // each between spaces
  std::string_view caution{};
};

// What SGLang, vLLM, Megatron and models' configs call our keys. They are named rather than
// accepted, since several mean something slightly different there.
constexpr std::array kOtherNames{
    OtherNames{"num_experts",
               " n_routed_experts num_local_experts num_routed_experts n_experts moe_num_experts"
               " num_moe_experts global_num_experts num_logical_experts "},
    OtherNames{"top_k",
               " topk k num_experts_per_tok num_experts_per_token experts_per_token moe_k moe_topk"
               " moe_top_k moe_router_topk top_k_experts ",
               ", which does not count shared experts"},
    OtherNames{"scoring_func",
               " score_func score_function scoring_function moe_router_score_function "},
    OtherNames{"renormalize", " norm_topk_prob route_norm moe_renormalize renormalise normalize "},
    OtherNames{"use_correction_bias",
               " correction_bias e_score_correction_bias use_routing_bias use_expert_bias"
               " moe_router_enable_expert_bias ",
               " (true or false)"},
    OtherNames{"num_expert_group",
               " n_group n_groups num_groups num_expert_groups moe_router_num_groups"
               " use_grouped_topk ",
               " (the number of groups)"},
    OtherNames{"topk_group", " num_limited_groups n_limited_groups moe_router_group_topk "},
    OtherNames{"group_score", " topk_method ",
               " (noaux_tc is top2_sum with use_correction_bias; group_limited_greedy is max)"},
    OtherNames{"routed_scaling_factor",
               " route_scale scaling_factor moe_router_topk_scaling_factor"
               " apply_routed_scaling_factor_on_output apply_routed_scale_to_output ",
               ", which always goes into the weights"},
    OtherNames{"logit_softcap", " moe_softcapping router_logit_softcapping softcap "},
    OtherNames{"num_fused_shared_experts", " n_shared_experts num_shared_experts ",
               ", only if the engine runs them among the routed experts"},
    OtherNames{"num_physical_experts", " num_redundant_experts ep_num_redundant_experts ",
               ", which counts the experts and their replicas"},
};

std::string cure(const YamlNode& entry, std::span<const std::string_view> known) {
  const std::string& key = entry.key;
  if (std::ranges::count(routing_keys(), key) != 0)
    return fmt::format("it belongs under routing, as routing.{}", key);
  if (std::ranges::count(top_level_keys(), key) != 0)
    return "it belongs at the top level, not indented";
  if (key == "model_type" || key == "architectures") {
    return "a Hugging Face config goes in a .json file of its own, which `model:` can name";
  }
  for (const OtherNames& other : kOtherNames) {
    if (other.names.find(" " + key + " ") != std::string_view::npos) {
      return fmt::format("here that setting is routing.{}{}", other.key, other.caution);
    }
  }
  if (entry.anchored && std::ranges::count(known, "routing") != 0) {
    return "a key that only holds an anchor must start with x-";
  }
  const bool invisible = printable(key) != key;
  return fmt::format("{}the nearest known key is {}",
                     invisible ? "it holds an invisible character, and " : "", nearest(key, known));
}

}  // namespace

void refuse_unknown_key(const YamlNode& entry, std::span<const std::string_view> known,
                        const std::string& where) {
  refuse_at(where, fmt::format("unknown key {}; {}", in_quotes(entry.key), cure(entry, known)));
}

}  // namespace moe_router::config
