#include "baseline.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace moe_router::bench {
namespace {

constexpr auto kHigher = [](const auto& a, const auto& b) { return a.first > b.first; };

}  // namespace

Baseline::Baseline(const moer_routing& routing, std::vector<float> bias)
    : routing_(routing),
      bias_(std::move(bias)),
      scores_(routing.num_experts),
      keys_(routing.num_experts),
      groups_(routing.num_expert_group) {
  bias_.resize(routing.num_experts);
}

inline void Baseline::score_row(const void* logits, moer_dtype dtype, int64_t row) {
  const int experts = routing_.num_experts;
  float* s = scores_.data();
  if (dtype == MOER_F32) {
    std::memcpy(s, static_cast<const float*>(logits) + row * experts, experts * sizeof(float));
  } else {
    const uint16_t* z = static_cast<const uint16_t*>(logits) + row * experts;
    for (int e = 0; e < experts; ++e) s[e] = std::bit_cast<float>(uint32_t{z[e]} << 16);
  }
  if (routing_.scoring_func == MOER_SCORING_SIGMOID) {
    for (int e = 0; e < experts; ++e) s[e] = 1 / (1 + std::exp(-s[e]));
  } else if (routing_.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
    for (int e = 0; e < experts; ++e) s[e] = std::sqrt(std::log1p(std::exp(s[e])));
  } else if (routing_.scoring_func == MOER_SCORING_SOFTMAX) {
    float top = s[0];
    float sum = 0;
    for (int e = 0; e < experts; ++e) top = std::max(top, s[e]);
    for (int e = 0; e < experts; ++e) sum += s[e] = std::exp(s[e] - top);
    for (int e = 0; e < experts; ++e) s[e] /= sum;
  }
}

inline void Baseline::choose_groups() {
  const int groups = routing_.num_expert_group;
  const int size = routing_.num_experts / groups;
  const float* s = scores_.data();
  const float* bias = bias_.data();
  for (int g = 0; g < groups; ++g) {
    float first = -1e30F;
    float second = 0;
    if (routing_.group_score == MOER_GROUP_SCORE_TOP2_SUM) {
      second = first;
      for (int e = g * size; e < (g + 1) * size; ++e) {
        second = std::max(second, std::min(first, s[e] + bias[e]));
        first = std::max(first, s[e] + bias[e]);
      }
    } else {
      for (int e = g * size; e < (g + 1) * size; ++e) first = std::max(first, s[e] + bias[e]);
    }
    groups_[g] = {first + second, g};
  }
  std::partial_sort(groups_.begin(), groups_.begin() + routing_.topk_group, groups_.end(), kHigher);
}

void Baseline::route(const void* logits, moer_dtype dtype, int64_t rows, int32_t* ids,
                     float* weights) {
  const int k = routing_.top_k;
  const int kept = routing_.topk_group;
  const int size = routing_.num_experts / routing_.num_expert_group;
  const float* s = scores_.data();
  const float* bias = bias_.data();
  auto* keys = keys_.data();
  for (int64_t row = 0; row < rows; ++row, ids += k, weights += k) {
    score_row(logits, dtype, row);
    if (routing_.num_expert_group > 1) choose_groups();
    for (int g = 0; g < kept; ++g) {
      for (int i = 0, e = groups_[g].second * size; i < size; ++i, ++e) {
        keys[g * size + i] = {s[e] + bias[e], e};
      }
    }
    std::partial_sort(keys, keys + k, keys + kept * size, kHigher);
    float sum = routing_.renormalize_epsilon;
    for (int j = 0; j < k; ++j) sum += s[ids[j] = keys[j].second];
    const float scale = routing_.routed_scaling_factor / (routing_.renormalize != 0 ? sum : 1);
    for (int j = 0; j < k; ++j) weights[j] = s[keys[j].second] * scale;
  }
}

}  // namespace moe_router::bench
