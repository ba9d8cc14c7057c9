// From a row's picks to their weights.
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

// Cleans and scores the picked experts alone.
template <WarpLike Warp, int kSlots>
MOER_DEVICE void score_picks(const Warp& warp, const SelectJob& job, Row row,
                             Picks<kSlots>& picks) {
  const moer_routing& routing = job.batch.routing;
  float z[kSlots] = {};
  float highest = kit::kLowest;
  each_pick(warp, job, picks, [&](int j) {
    z[j] = capped(routing, clean_logit(job, row, picks.ids[j]));
    highest = larger(highest, z[j]);
  });
  if (routing.scoring_func == MOER_SCORING_SOFTMAX && routing.renormalize != 0) {
    picks.softmax = {highest_of(warp, highest), 1.0F};
  }
  each_pick(warp, job, picks,
            [&](int j) { picks.scores[j] = score(routing, picks.softmax, z[j]); });
}

template <WarpLike Warp, int kSlots>
MOER_DEVICE void weigh(const Warp& warp, const SelectJob& job, const Picks<kSlots>& picks,
                       float (&weights)[kSlots]) {
  const moer_routing& routing = job.batch.routing;
  OrderedSum<Warp> sum;
  each_pick(warp, job, picks, [&](int j) { sum.add(j, picks.scores[j]); });
  const float total = routing.renormalize != 0 ? sum.total(warp, routing.top_k) : 0.0F;
  each_pick(warp, job, picks,
            [&](int j) { weights[j] = Exact::weight(routing, picks.scores[j], total); });
}

}  // namespace moe_router::simt
