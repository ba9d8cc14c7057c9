#include "model/names.hpp"

#include <algorithm>

#include "text/text.hpp"

namespace moe_router::model {
namespace {

constexpr Alias kAliases[] = {
    {"aria", "aria_text"},
    {"bailing_moe_linear", "bailing_moe"},
    {"bailing_moe_v3_vl", "bailing_hybrid"},
    {"bailingmm_moe_v2_lite", "bailing_moe_v2", true},
    {"deepseek_ocr2", "deepseek_ocr2_text"},
    {"deepseek_v41", "deepseek_v41_text"},
    {"deepseek_vl_v2", "deepseek"},
    {"diffusion_gemma", "diffusion_gemma_text"},
    {"dots3_note", "dots3_note_text"},
    {"dots_vlm", "deepseek_v3"},
    {"ernie4_5_moe_vl", "ernie4_5_vl_moe_text"},
    {"ernie4_5_vl_moe", "ernie4_5_vl_moe_text"},
    {"gemma4", "gemma4_text"},
    {"gemma4_unified", "gemma4_text"},
    {"gigachat4", "gigachat3_5"},
    {"glm4v_moe", "glm4v_moe_text"},
    {"glm5_next", "glm5_next_text"},
    {"hy_v4_flash", "hy_v4_flash_text"},
    {"hy_v4_flash_vl", "hy_v4_flash_text"},
    {"hy_v4_vl", "hy_v4_vl_text"},
    {"inkling2", "inkling2_text"},
    {"inkling2_loop", "inkling2_loop_text"},
    {"inkling2_model", "inkling2_text"},
    {"inkling_mm_model", "inkling_text"},
    {"inkling_model", "inkling_text"},
    {"intern_s2_preview", "qwen3_5_moe_text"},
    {"interns1_pro", "interns1_pro_text"},
    {"interns2_mobius", "interns2_mobius_text"},
    {"kimi_k25", "deepseek_v3", true},
    {"kimi_k3", "kimi_linear", true},
    {"kimi_k31", "kimi_linear", true},
    {"kimi_vl", "deepseek_v3", true},
    {"llada2_moe_veomni", "llada2_moe"},
    {"llama4", "llama4_text"},
    {"longcat_flash_ngram", "longcat_flash"},
    {"mimo_v2", "mimo_v2_flash"},
    {"ming_v3_asr", "bailing_hybrid"},
    {"minicpm3", "minicpm"},
    {"minimax_m3", "minimax_m3_vl_text"},
    {"minimax_m3_mtp", "minimax_m3_vl_text"},
    {"minimax_m3_text", "minimax_m3_vl_text"},
    {"minimax_m3_vl", "minimax_m3_vl_text"},
    {"mistral_large4", "mistral_large4_text"},
    {"mistral_large_4", "mistral_large4_text"},
    {"moondream3_text", "moondream3"},
    {"muse_spark", "muse_spark_text"},
    {"nemo_speechlm", "nemotron_h", true},
    {"nemotron4", "nemotron4_text"},
    {"nemotron_h_puzzle", "nemotron_h"},
    {"qwen3_5_moe", "qwen3_5_moe_text"},
    {"qwen3_omni_moe", "qwen3_omni_moe_thinker"},
    {"qwen3_omni_moe_thinker", "qwen3_omni_moe_text"},
    {"qwen3_vl_moe", "qwen3_vl_moe_text"},
    {"qwen4", "qwen4_text"},
    {"qwen4_exp", "qwen4_exp_text"},
    {"qwen4_moe", "qwen4_moe_text"},
    {"step3_vl", "step3_text"},
    {"step3p7", "step3p5"},
    {"step5_vl", "step5"},
    {"unlimited_ocr", "unlimited_ocr_text"},
    {"unlimited-ocr", "deepseek"},
    {"unlimited_language", "deepseek"},
    {"xllm", "k2_horizon"},
};

constexpr std::string_view kCapacity = "it drops the tokens that exceed an expert's capacity";

constexpr Refusal kRefusals[] = {
    {"doge", "its experts, if it has any, are found by product keys"},
    {"muse_spark_dspark", "it is a draft model with dense layers, whatever its `moe` key holds"},
    {"musespark1x_text", "no router reads its `moe` key; use the config of type muse_spark"},
    {"nllb-moe", kCapacity},
    {"switch_transformers", kCapacity},
    {"vitpose_backbone", "the caller names its expert, and no router does"},
};

// Most classes spell their model_type, as Qwen3MoeForCausalLM does qwen3_moe. These don't.
constexpr std::pair<std::string_view, std::string_view> kOtherSpellings[] = {
    {"BailingMM2Native", "bailingmm_moe_v2_lite"},
    {"BailingMMNative", "bailingmm_moe_v2_lite"},
    {"BailingMoeLinearV2", "bailing_moe"},
    {"BailingMoeV2_5", "bailing_moe"},
    {"BailingMoeV3", "bailing_hybrid"},
    {"DeepseekOCR", "deepseek_vl_v2"},
    {"DeepseekV3BidirectionalModel", "deepseek_v3"},
    {"DeepseekVL2", "deepseek_vl_v2"},
    {"Grok1Model", "grok-1"},
    {"HfMoondream", "moondream3"},
    {"HunYuanMoEV1", "hunyuan_v1_moe"},
    {"HunyuanImage3", "hunyuan_image_3_moe"},
    {"Inkling", "inkling_mm_model"},
    {"KimiK3Linear", "kimi_linear"},
    {"LLaDA2MoeModelLM", "llada2_moe"},
    {"MiMoV2Omni", "mimo_v2"},
    {"MiniCPM5", "minicpm5_moe"},
    {"MiniMaxM1", "minimax"},
    {"MiniMaxM3Sparse", "minimax_m3"},
    {"MiniMaxText01", "minimax"},
    {"NomicBertModel", "nomic_bert"},
    {"PanguProMoEV2", "pangu_ultra_moe"},
    {"UnlimitedOCR2Text", "unlimited_language"},
    {"UnlimitedOCRV2", "unlimited-ocr"},
    {"XverseMoe", "xverse"},
};

template <class Table, class Matches>
auto find_row(const Table& table, Matches matches) {
  const auto row =
      std::ranges::find_if(table, [&](auto& each) { return matches(each.model_type); });
  return row == std::end(table) ? nullptr : &*row;
}

template <class Matches>
const Family* find_family_that(Matches matches) {
  const Family* family = find_row(transformers_families(), matches);
  return family != nullptr ? family : find_row(engine_families(), matches);
}

auto equals(std::string_view wanted) {
  return [wanted](std::string_view model_type) { return model_type == wanted; };
}

std::string letters_and_digits(std::string_view name) {
  std::string plain = lower_case(name);
  std::erase_if(plain, [](char letter) { return letter == '_' || letter == '-'; });
  return plain;
}

}  // namespace

const Family* find_family(std::string_view model_type) {
  return find_family_that(equals(model_type));
}
const Alias* find_alias(std::string_view model_type) {
  return find_row(kAliases, equals(model_type));
}
const Refusal* find_refusal(std::string_view model_type) {
  return find_row(kRefusals, equals(model_type));
}

std::string_view type_of_architecture(std::string_view architecture) {
  const std::string_view stem = architecture.substr(0, architecture.find("For"));
  for (const auto& [spelling, model_type] : kOtherSpellings) {
    if (spelling == stem) return model_type;
  }
  const auto spelled = [plain = letters_and_digits(stem)](std::string_view model_type) {
    return letters_and_digits(model_type) == plain;
  };
  if (const Family* family = find_family_that(spelled)) return family->model_type;
  if (const Alias* alias = find_row(kAliases, spelled)) return alias->model_type;
  const Refusal* refusal = find_row(kRefusals, spelled);
  return refusal != nullptr ? refusal->model_type : "";
}

}  // namespace moe_router::model
