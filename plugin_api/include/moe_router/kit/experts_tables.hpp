// The activations and the published weight formats of `experts`, an entry each.
#pragma once

#include <string_view>

#include "moe_router/kit/dtypes.hpp"

namespace moe_router::kit {

enum class Takes { kNo, kOptional, kRequired };

struct ActivationRow {
  moer_activation activation;
  const char* name;
  bool needs_gate = false;
  Takes limit = Takes::kNo;
  Takes up_limit = Takes::kNo;
  Takes alpha = Takes::kNo;
};

// clang-format off
inline constexpr std::array kActivations{
  ActivationRow{MOER_ACTIVATION_SILU,       "silu"},
  ActivationRow{MOER_ACTIVATION_GELU,       "gelu"},
  ActivationRow{MOER_ACTIVATION_GELU_TANH,  "gelu_tanh"},
  ActivationRow{MOER_ACTIVATION_RELU2,      "relu2"},
  ActivationRow{MOER_ACTIVATION_CLAMP_SILU, "clamp_silu", true, Takes::kRequired},
  ActivationRow{MOER_ACTIVATION_SILU_CLAMP, "silu_clamp", true, Takes::kRequired},
  ActivationRow{MOER_ACTIVATION_SWIGLU_OAI, "swiglu_oai", true, Takes::kRequired, Takes::kNo,
                Takes::kRequired},
  ActivationRow{MOER_ACTIVATION_SITU,       "situ",       true, Takes::kRequired, Takes::kOptional},
};
// clang-format on

// For an activation that this release knows.
constexpr const ActivationRow& activation_row(moer_activation activation) {
  return kActivations.at(activation - MOER_ACTIVATION_SILU);
}

// A call may mix any quantized type, block and scale type. These are the mixes that have names.
struct WeightFormat {
  static constexpr int64_t kWholeAxis = INT32_MAX;

  const char* name;
  moer_dtype dtype;
  moer_dtype scale_dtype = 0;  // 0 without scales
  int64_t block_outputs = 0;
  int64_t block_inputs = 0;
  bool has_multiplier = false;
};

// clang-format off
inline constexpr std::array kWeightFormats{
  WeightFormat{"f32",            MOER_F32},
  WeightFormat{"bf16",           MOER_BF16},
  WeightFormat{"f16",            MOER_F16},
  WeightFormat{"fp8-block",      MOER_F8_E4M3, MOER_F32,     128, 128},
  WeightFormat{"fp8-block-e8m0", MOER_F8_E4M3, MOER_E8M0,    128, 128},
  WeightFormat{"fp8-channel",    MOER_F8_E4M3, MOER_BF16,    1,   WeightFormat::kWholeAxis},
  WeightFormat{"fp8-tensor",     MOER_F8_E4M3, MOER_F32,     WeightFormat::kWholeAxis,
                                                             WeightFormat::kWholeAxis},
  WeightFormat{"mxfp8",          MOER_F8_E4M3, MOER_E8M0,    1,   32},
  WeightFormat{"mxfp4",          MOER_FP4X2,   MOER_E8M0,    1,   32},
  WeightFormat{"nvfp4",          MOER_FP4X2,   MOER_F8_E4M3, 1,   16, true},
  WeightFormat{"int4",           MOER_INT4X2,  MOER_BF16,    1,   32},
};
// clang-format on

// The types of the formats that have scales.
constexpr Dtypes kQuantized = [] {
  Dtypes dtypes = 0;
  for (const WeightFormat& format : kWeightFormats) {
    if (format.scale_dtype != 0) dtypes |= only(format.dtype);
  }
  return dtypes;
}();
constexpr Dtypes kScaleTypes = kFloat | only(MOER_F8_E4M3) | only(MOER_E8M0);

// A block that does not span all the inputs has a multiple of this many.
constexpr int64_t kBlockInputsUnit = 16;

}  // namespace moe_router::kit
