// The exact arithmetic on one float at a time, for host and device code.
#pragma once

#include <cmath>

#include "moe_router/kit/floats.hpp"

#if defined(__FAST_MATH__)
#error "fast-math changes the bits that every backend must agree on"
#endif

namespace moe_router::kit {

// The operations that ExactLanes is built from.
struct ScalarLanes {
  using Value = float;
  static MOER_INLINE float all(float value) { return value; }
  static MOER_INLINE float add(float a, float b) { return a + b; }
  static MOER_INLINE float sub(float a, float b) { return a - b; }
  static MOER_INLINE float mul(float a, float b) { return a * b; }
  static MOER_INLINE float div(float a, float b) { return a / b; }
  static MOER_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
  static MOER_INLINE float sqrt(float a) { return ::sqrtf(a); }
  // Both give `limit` when `a` is NaN or equal to it.
  static MOER_INLINE float above(float a, float limit) { return a > limit ? a : limit; }
  static MOER_INLINE float below(float a, float limit) { return a < limit ? a : limit; }
  static MOER_INLINE float if_less(float a, float b, float yes, float no) {
    return a < b ? yes : no;
  }
  static MOER_INLINE float zero_if_nan(float a) {
    return (bits_of(a) & ~kSign) > 0x7F800000U ? 0.0F : a;
  }
  static MOER_INLINE float minus_abs(float a) { return float_of(bits_of(a) | kSign); }
  static MOER_INLINE float with_sign_of(float a, float sign) {
    return float_of((bits_of(a) & ~kSign) | (bits_of(sign) & kSign));
  }
  // The float whose exponent field is the low bits of `a`.
  static MOER_INLINE float to_exponent(float a) { return float_of(bits_of(a) << 23); }

 private:
  static constexpr uint32_t kSign = 0x80000000U;
};

#include "moe_router/kit/exact_lanes.inc"

using Exact = ExactLanes<ScalarLanes>;

// The one order for sums over experts and over picks: term i joins partial sum i mod 32, in rising
// order. Then partial sum j takes in j + 16, then j + 8, and so on. Terms are never negative, so
// absent ones may be added as 0 or left out.
constexpr int kPartialSums = 32;

template <class Term>
MOER_INLINE float ordered_sum(int count, Term term) {
  float partial[kPartialSums] = {};
  for (int i = 0; i < count; ++i) partial[i % kPartialSums] += term(i);
  for (int half = kPartialSums / 2; half > 0; half /= 2) {
    for (int j = 0; j < half; ++j) partial[j] += partial[j + half];
  }
  return partial[0];
}

// Whether keys are score + bias rather than logits.
MOER_INLINE bool keys_are_scores(const moer_routing& routing) {
  if (routing.bias_target == MOER_BIAS_ON_LOGITS) return false;
  return routing.use_correction_bias != 0 ||
         (routing.num_expert_group > 1 && routing.group_score == MOER_GROUP_SCORE_TOP2_SUM);
}

// Whether the weights are ratios of Exact::ratio_term. A renormalized softmax is scaled already.
MOER_INLINE bool weighs_ratio_terms(const moer_routing& routing) {
  return routing.renormalize != 0 && routing.renormalize_epsilon == 0 &&
         routing.scoring_func != MOER_SCORING_SOFTMAX;
}

// The columns of the logits, and the rows of the gate: E, then any that weigh the shared experts.
MOER_INLINE constexpr int logit_columns(const moer_routing& routing) {
  const bool constant = routing.shared_weight_func == MOER_SHARED_WEIGHT_CONSTANT;
  return routing.num_experts + (constant ? 0 : routing.num_fused_shared_experts);
}

// An integer that orders as `key` does, with -0 equal to +0. It is above 0 for every non-NaN key.
MOER_INLINE uint32_t ordered_bits(float key) {
  const uint32_t bits = bits_of(key);
  return (bits & 0x80000000U) != 0 ? 0U - bits : bits | 0x80000000U;
}

}  // namespace moe_router::kit
