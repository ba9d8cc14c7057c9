#include "cpu/select/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "cpu/select/served.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simd {
namespace {

constexpr int kMaxLocalCounts = 2 * MOER_MAX_EXPERTS;

using kit::divide_up;
using kit::round_up;

int power_of_two_from(int count) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(count)));
}

Keys keys_of(const moer_routing& routing) {
  if (routing.bias_target == MOER_BIAS_ON_LOGITS) return Keys::kBiasedLogits;
  return kit::keys_are_scores(routing) ? Keys::kScores : Keys::kLogits;
}

Weights weights_of(const moer_routing& routing) {
  if (routing.scoring_func == MOER_SCORING_SPARSEMIXER) return Weights::kSparseMixer;
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    return routing.renormalize != 0 ? Weights::kSoftmaxOfPicks : Weights::kSoftmaxOfAll;
  }
  const bool joint = routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT;
  return joint || kit::weighs_ratio_terms(routing) ? Weights::kRatios : Weights::kScores;
}

// Ranked by their best key, the first top_k groups hold all the picks.
bool groups_matter(const moer_routing& routing) {
  const bool by_best_key = routing.group_score != MOER_GROUP_SCORE_TOP2_SUM ||
                           routing.num_expert_group == routing.num_experts;
  return routing.topk_group < routing.num_expert_group &&
         !(by_best_key && routing.topk_group >= routing.top_k);
}

Depths full_depths(int candidates, int list_size, int lanes) {
  const int vectors = power_of_two_from(divide_up(candidates, lanes));
  Depths depths{};
  for (size_t round = 0; round < depths.size(); ++round) {
    depths[round] = std::min(list_size, vectors << round);
  }
  return depths;
}

// A bound on the chance that some lane holds more than `depth` of `picks` random picks.
double chance_of_overflow(int picks, int lanes, int depth) {
  double exactly = 1;  // the binomial chance that one lane holds `held` picks
  for (int i = 0; i < picks; ++i) exactly /= lanes;
  double more = 0;
  for (int held = picks; held > depth; --held) {
    more += exactly;
    exactly *= static_cast<double>(held) * (lanes - 1) / (picks - held + 1);
  }
  return more * lanes;
}

Depths shallow_depths(const Depths& full, int top_k, int lanes) {
  constexpr double kRare = 0.015;
  Depths depths{};
  int depth = std::min(full[0], 4);  // less saves too little to pay for the overflows
  while (depth < full[0] && chance_of_overflow(top_k, lanes, depth) > kRare) depth *= 2;
  depths[0] = depth;
  for (int round = 1; (lanes >> round) > 0; ++round) {
    // The last round, which the tile's rows share, also keeps the runner-up.
    const bool deepens = (lanes >> round) == 1
                             ? depth <= top_k && depth < MOER_MAX_TOP_K
                             : chance_of_overflow(top_k, lanes >> round, depth) > kRare;
    depths[round] = depth *= deepens ? 2 : 1;
  }
  return depths;
}

// The settings that the screen has a cheap score for.
bool can_screen(const moer_routing& routing) {
  return (kit::settings_of(routing) & ~kScreened.settings) == 0 && kit::keys_are_scores(routing) &&
         routing.logit_softcap == 0 &&
         (routing.scoring_func == MOER_SCORING_SIGMOID ||
          routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS);
}

// The screen saves on each vector of each row, and pays for a tile and each slot of its shortlist.
int rows_that_repay_screen(const moer_routing& routing, int candidates, int shortlist, int lanes) {
  constexpr int kVectorsPerTile = 30;
  constexpr int kVectorsPerSlot = 4;
  constexpr int kCandidatesPerSlot = 8;
  const bool pays = can_screen(routing) && lanes > 1 && candidates >= 2 * lanes &&
                    candidates >= 2 * shortlist &&
                    routing.num_experts >= kCandidatesPerSlot * shortlist;
  if (!pays) return std::numeric_limits<int>::max();
  // A vector of 16 lanes costs the exact method about as much as two of 8.
  const int vectors = divide_up(routing.num_experts, std::min(lanes, 8));
  const int rows = divide_up(kVectorsPerTile + kVectorsPerSlot * shortlist, vectors);
  return std::min(rows < 4 ? rows + 1 : rows, lanes);  // measured: a few rows repay it later
}

}  // namespace

Plan::Plan(const moer_routing& routing, int lanes)
    : keyed_by(keys_of(routing)),
      weighed_by(weights_of(routing)),
      list_size(power_of_two_from(routing.top_k)),
      drops_groups(groups_matter(routing)),
      group_size(routing.num_experts / routing.num_expert_group),
      group_size_inverse((1U << kInverseBits) / group_size + 1),
      candidates(drops_groups ? routing.topk_group * group_size : routing.num_experts),
      exact_depths(full_depths(candidates, list_size, lanes)),
      screen_depths(shallow_depths(exact_depths, routing.top_k, lanes)),
      shortlist(std::min(routing.top_k + 1,
                         screen_depths[std::countr_zero(static_cast<unsigned>(lanes))])),
      min_screened_rows(rows_that_repay_screen(routing, candidates, shortlist, lanes)),
      padded(round_up(candidates,
                      (list_size <= kMaxRegisterList ? list_size : exact_depths[0]) * lanes)),
      tag_bits(power_of_two_from(padded) - 1),
      key_stride(padded + lanes),
      row_stride(round_up(routing.num_experts, lanes) + lanes),
      group_stride(round_up(routing.num_expert_group, lanes) + lanes),
      counts_locally(routing.num_physical_experts <= kMaxLocalCounts) {
  lay_out_scratch(routing, lanes);
}

void Plan::lay_out_scratch(const moer_routing& routing, int lanes) {
  const auto reserve = [this](int words) {
    const size_t offset = scratch_size;
    scratch_size += round_up<size_t>(words * sizeof(int32_t), kScratchAlignment);
    return offset;
  };
  const bool screens = min_screened_rows <= lanes;
  bias = reserve(row_stride);
  other_bias = reserve(routing.use_correction_bias != 0 ? row_stride : 0);
  screen_bias = reserve(screens ? row_stride : 0);
  row = reserve(row_stride + kRowSlack);
  scores = reserve(kMaxKeptScoreRows * row_stride);
  picks = reserve(2 * round_up(lanes * list_size, 16));
  slots = reserve(3 * lanes * (list_size + 1));
  terms = reserve(lanes * (routing.top_k + routing.num_fused_shared_experts));
  all_keys = reserve(drops_groups ? lanes * row_stride : 0);
  group_keys = reserve(drops_groups ? lanes * group_stride : 0);
  kept_groups = reserve(drops_groups ? lanes * routing.topk_group : 0);
  keys = reserve(lanes * key_stride);
  lane_lists = reserve(lanes * exact_depths[0] * lanes);
  row_lists = reserve(lanes * exact_depths[0] * lanes);
  load = reserve(counts_locally ? routing.num_physical_experts + 1 : 0);
}

}  // namespace moe_router::simd
