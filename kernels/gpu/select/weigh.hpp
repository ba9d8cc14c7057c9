// From a token's picks to their weights, and to those of its shared experts.
#pragma once

#include "gpu/select/scores.hpp"

namespace moe_router::simt {

// Calls step(j) for this lane's slots that hold an expert.
template <WarpLike Warp, int kSlots, class Step>
MOER_DEVICE void each_pick(const Warp& warp, const SelectJob& job, const Picks<kSlots>& picks,
                           Step step) {
  each_slot<kSlots>(warp, job, [&](int j, int /*slot*/) {
    if (picks.ids[j] != kit::kNoExpert) step(j);
  });
}

// Calls step(column, capped z) for the shared experts that are in the picks' sum. A lane takes the
// columns of the output that are its own modulo kWidth, as OrderedSum wants.
template <WarpLike Warp, class Step>
MOER_DEVICE void each_joint_column(const Warp& warp, const SelectJob& job, Token token, Step step) {
  const moer_routing& routing = job.batch.routing;
  if (routing.shared_weight_func != MOER_SHARED_WEIGHT_JOINT) return;
  MOER_NO_UNROLL
  for (int column = warp.lane(); column < routing.top_k + routing.num_fused_shared_experts;
       column += Warp::kWidth) {
    if (column >= routing.top_k) step(column, shared_logit(job, token, column - routing.top_k));
  }
}

// What all of a token's weights have in common.
struct Weigher {
  Softmax softmax;
  float highest = 0.0F;  // of the terms' logits, for ratio terms
  float sum = 0.0F;      // of the terms, when renormalizing

  [[nodiscard]] MOER_DEVICE float term(const SelectJob& job, float capped) const {
    const moer_routing& routing = job.batch.routing;
    return job.layout.ratio_terms ? Exact::ratio_term(routing.scoring_func, capped, highest)
                                  : score(routing, softmax, capped);
  }

  [[nodiscard]] MOER_DEVICE float shared_weight(const SelectJob& job, Token token,
                                                int shared) const {
    const moer_routing& routing = job.batch.routing;
    if (routing.shared_weight_func == MOER_SHARED_WEIGHT_CONSTANT) {
      return routing.shared_expert_weight + 0.0F;  // turns -0 into +0
    }
    const float z = shared_logit(job, token, shared);
    return routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT
               ? Exact::weight(routing, term(job, z), sum)
               : job.batch.gated_shared_weight(z);
  }
};

// Cleans and scores the picked experts alone.
template <WarpLike Warp, int kSlots>
MOER_DEVICE void score_picks(const Warp& warp, const SelectJob& job, Token token,
                             Picks<kSlots>& picks, Weigher& weigher) {
  const moer_routing& routing = job.batch.routing;
  float z[kSlots] = {};
  float highest = kit::kLowest;
  each_pick(warp, job, picks, [&](int j) {
    z[j] = capped(routing, clean_logit(token, picks.ids[j]));
    highest = larger(highest, z[j]);
  });
  if (routing.scoring_func == MOER_SCORING_SOFTMAX && routing.renormalize != 0) {
    weigher.softmax = {highest_of(warp, highest), 1.0F};
  } else if (job.layout.ratio_terms) {
    each_joint_column(warp, job, token,
                      [&](int /*column*/, float shared) { highest = larger(highest, shared); });
    weigher.highest = highest_of(warp, highest);
  }
  each_pick(warp, job, picks, [&](int j) { picks.scores[j] = weigher.term(job, z[j]); });
}

// Sparsemixer's score of expert `id`: its share of a softmax over the experts near it, without
// the one that is `excluded`.
template <WarpLike Warp>
MOER_DEVICE float mixer_score(const Warp& warp, const SelectJob& job, Token token, int32_t id,
                              int32_t excluded) {
  const moer_routing& routing = job.batch.routing;
  const auto each_other = [&](auto step) {
    MOER_UNROLL_4
    for (int expert = warp.lane(); expert < routing.num_experts; expert += Warp::kWidth) {
      if (expert != excluded) step(expert, clean_logit(token, expert));
    }
  };
  float highest = kit::kLowest;
  each_other([&](int /*expert*/, float z) { highest = larger(highest, z); });
  highest = highest_of(warp, highest);
  const float picked = clean_logit(token, id);
  OrderedSum<Warp> sum;
  each_other([&](int expert, float z) {
    sum.add(expert / Warp::kWidth, Exact::mixer_term(z, picked, highest, routing.jitter_epsilon));
  });
  return Exact::softmax_term(picked, highest) *
         Exact::softmax_factor(sum.total(warp, Warp::kWidth));
}

template <WarpLike Warp, int kSlots>
MOER_DEVICE void score_by_mixer(const Warp& warp, const SelectJob& job, Token token,
                                Picks<kSlots>& picks) {
  int32_t excluded = kit::kNoExpert;
  MOER_NO_UNROLL
  for (int slot = 0; slot < 2; ++slot) {
    const auto id = static_cast<int32_t>(warp.shuffle(picks.ids[0], slot));
    const float score =
        id == kit::kNoExpert || id == excluded ? 0.0F : mixer_score(warp, job, token, id, excluded);
    if (warp.lane() == slot) picks.scores[0] = score;
    excluded = id;
  }
}

template <WarpLike Warp, int kSlots>
MOER_DEVICE Weigher weigh(const Warp& warp, const SelectJob& job, Token token, Picks<kSlots>& picks,
                          float (&weights)[kSlots]) {
  const moer_routing& routing = job.batch.routing;
  Weigher weigher{picks.softmax};
  if (routing.scoring_func == MOER_SCORING_SPARSEMIXER) {
    score_by_mixer(warp, job, token, picks);
  } else if (!picks.scored) {
    score_picks(warp, job, token, picks, weigher);
  }
  if (routing.renormalize != 0) {
    OrderedSum<Warp> sum;
    each_pick(warp, job, picks, [&](int j) { sum.add(j, picks.scores[j]); });
    each_joint_column(warp, job, token, [&](int column, float z) {
      sum.add(column / Warp::kWidth, weigher.term(job, z));
    });
    const bool joint = routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT;
    weigher.sum = sum.total(warp, joint ? Warp::kWidth : routing.top_k);
  }
  each_pick(warp, job, picks,
            [&](int j) { weights[j] = Exact::weight(routing, picks.scores[j], weigher.sum); });
  return weigher;
}

}  // namespace moe_router::simt
