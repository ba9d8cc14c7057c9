// Steps 2 and 3 on one logit, and what both ways of picking hand to step 7.
#pragma once

#include "gpu/job.hpp"
#include "gpu/warp.hpp"

namespace moe_router::simt {

using kit::Exact;

// The warp's row: `local` in the job's logits, and `index` in the call's other tensors.
struct Row {
  int64_t local;
  int64_t index;
};

// A row's softmax over all its experts.
struct Softmax {
  float highest = 0.0F;
  float factor = 0.0F;

  [[nodiscard]] MOER_DEVICE float score(float capped) const {
    return Exact::softmax_term(capped, highest) * factor;
  }
};

// Slot `turn * kWidth + lane` of a row is ids[turn] in that lane.
template <int kTurns>
struct Picks {
  int32_t ids[kTurns];
  float scores[kTurns];  // set if `scored`
  bool scored;
  Softmax softmax;  // set if needs_whole_softmax
};

MOER_DEVICE bool needs_whole_softmax(const Job& job) {
  const moer_routing& routing = job.batch.routing;
  return routing.scoring_func == MOER_SCORING_SOFTMAX &&
         (routing.renormalize == 0 || job.plan.keys_are_scores);
}

MOER_DEVICE float clean_logit(const Job& job, Row row, int expert) {
  return Exact::clean(job.batch.logits.number(row.local, expert));
}

MOER_DEVICE float capped(const moer_routing& routing, float z) {
  return routing.logit_softcap != 0.0F ? Exact::softcap(z, routing.logit_softcap) : z;
}

// Exact::sigmoid for z above kModerateLogit, by a division that spends no branch on extremes.
constexpr float kModerateLogit = -60.0F;

template <class Warp>
struct ModerateLanes : kit::ScalarLanes {
  static MOER_INLINE float div(float a, float b) { return Warp::quotient(a, b); }
};

template <class Warp>
MOER_DEVICE float moderate_sigmoid(float z) {
  return kit::ExactLanes<ModerateLanes<Warp>>::sigmoid(z);
}

MOER_DEVICE float score(const moer_routing& routing, const Softmax& softmax, float z) {
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) return softmax.score(z);
  return Exact::score(routing.scoring_func, z);
}

// Step 5's score of a group of two or more.
struct BestTwo {
  uint32_t first = kOut;
  uint32_t second = kOut;

  MOER_DEVICE void add(uint32_t key) {
    second = larger(second, smaller(first, key));
    first = larger(first, key);
  }

  [[nodiscard]] MOER_DEVICE uint32_t group_key(const moer_routing& routing) const {
    if (routing.group_score == MOER_GROUP_SCORE_MAX) return first;
    return kit::ordered_bits(float_of_key(first) + float_of_key(second));
  }
};

}  // namespace moe_router::simt
