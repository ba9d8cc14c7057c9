// Cleaning and scoring one logit, and the picks that go on to be weighed.
#pragma once

#include "gpu/select/job.hpp"
#include "gpu/select/reductions.hpp"

namespace moe_router::simt {

using kit::Exact;

// A token's softmax over all its experts.
struct Softmax {
  float highest = 0.0F;
  float factor = 0.0F;

  [[nodiscard]] MOER_DEVICE float score(float capped) const {
    return Exact::softmax_term(capped, highest) * factor;
  }
};

// Slot `j * kWidth + lane` of a token is ids[j] in that lane.
template <int kSlots>
struct Picks {
  int32_t ids[kSlots];
  float scores[kSlots];  // set if `scored`
  bool scored;
  Softmax softmax;  // set if needs_whole_softmax
};

MOER_DEVICE bool needs_whole_softmax(const SelectJob& job) {
  const moer_routing& routing = job.batch.routing;
  return routing.scoring_func == MOER_SCORING_SOFTMAX &&
         (routing.renormalize == 0 || job.layout.keys_are_scores);
}

MOER_DEVICE float clean_logit(const Token& token, int expert) {
  return Exact::clean(token.logits.number(expert));
}

MOER_DEVICE float capped(const moer_routing& routing, float z) {
  return routing.logit_softcap != 0.0F ? Exact::softcap(z, routing.logit_softcap) : z;
}

MOER_DEVICE float shared_logit(const SelectJob& job, Token token, int shared) {
  return capped(job.batch.routing, clean_logit(token, job.batch.routing.num_experts + shared));
}

// Within these bounds sigmoid and sqrtsoftplus have no extreme exponent to branch on, and
// ModerateExact gives Exact's bits.
constexpr float kModerateLogit = 60.0F;

MOER_DEVICE bool is_moderate(moer_scoring_func scoring_func, float z) {
  return z > -kModerateLogit && (scoring_func == MOER_SCORING_SIGMOID || z < kModerateLogit);
}

template <WarpLike Warp>
struct ModerateLanes : kit::ScalarLanes {
  static MOER_INLINE float div(float a, float b) { return Warp::quotient(a, b); }
  static MOER_INLINE float sqrt(float a) { return Warp::root(a); }
};

template <WarpLike Warp>
using ModerateExact = kit::ExactLanes<ModerateLanes<Warp>>;

MOER_DEVICE float score(const moer_routing& routing, const Softmax& softmax, float z) {
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) return softmax.score(z);
  return Exact::score(routing.scoring_func, z);
}

// Calls step(j, slot) for the routed slots of this lane.
template <int kSlots, WarpLike Warp, class Step>
MOER_DEVICE void each_slot(const Warp& warp, const SelectJob& job, Step step) {
  unrolled<kSlots>([&](int j) {
    const int slot = j * Warp::kWidth + warp.lane();
    if (slot < job.batch.routing.top_k) step(j, slot);
  });
}

}  // namespace moe_router::simt
