// The kernel: one warp takes one row through all of docs/routing.md.
#pragma once

#include "gpu/general_row.hpp"
#include "gpu/register_row.hpp"

namespace moe_router::simt {

// The rest of step 1, after a gate's matrix product.
template <class Warp>
MOER_DEVICE void finish_logits(const Warp& warp, const Job& job, Row row) {
  auto* logits = job.batch.logits.row<float>(row.local);
  MOER_NO_UNROLL
  for (int expert = warp.lane(); expert < job.batch.routing.num_experts; expert += Warp::kWidth) {
    if (job.gate_bias != nullptr) logits[expert] += job.gate_bias[expert];
    if (job.logits_out) job.logits_out.row<float>(row.index)[expert] = logits[expert];
  }
  warp.sync();
}

// Calls step(turn, slot) for the routed slots of this lane.
template <int kTurns, class Warp, class Step>
MOER_DEVICE void each_slot(const Warp& warp, const Job& job, Step step) {
  MOER_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int slot = turn * Warp::kWidth + warp.lane();
    if (slot < job.batch.routing.top_k) step(turn, slot);
  }
}

// Calls step(turn) for those of them that hold an expert.
template <class Warp, int kTurns, class Step>
MOER_DEVICE void each_pick(const Warp& warp, const Job& job, const Picks<kTurns>& picks,
                           Step step) {
  each_slot<kTurns>(warp, job, [&](int turn, int /*slot*/) {
    if (picks.ids[turn] != kit::kNoExpert) step(turn);
  });
}

// Steps 2 and 3 for the picked experts alone.
template <class Warp, int kTurns>
MOER_DEVICE void score_picks(const Warp& warp, const Job& job, Row row, Picks<kTurns>& picks) {
  const moer_routing& routing = job.batch.routing;
  float z[kTurns] = {};
  float highest = kit::kLowest;
  each_pick(warp, job, picks, [&](int turn) {
    z[turn] = capped(routing, clean_logit(job, row, picks.ids[turn]));
    highest = larger(highest, z[turn]);
  });
  if (routing.scoring_func == MOER_SCORING_SOFTMAX && routing.renormalize != 0) {
    picks.softmax = {highest_of(warp, highest), 1.0F};
  }
  each_pick(warp, job, picks,
            [&](int turn) { picks.scores[turn] = score(routing, picks.softmax, z[turn]); });
}

// Step 7.
template <class Warp, int kTurns>
MOER_DEVICE void weigh(const Warp& warp, const Job& job, const Picks<kTurns>& picks,
                       float (&weights)[kTurns]) {
  const moer_routing& routing = job.batch.routing;
  OrderedSum<Warp> sum;
  each_pick(warp, job, picks, [&](int turn) { sum.add(turn, picks.scores[turn]); });
  const float total = routing.renormalize != 0 ? sum.total(warp, routing.top_k) : 0.0F;
  each_pick(warp, job, picks,
            [&](int turn) { weights[turn] = Exact::weight(routing, picks.scores[turn], total); });
}

// Steps 8 to 10.
template <class Warp, int kTurns>
MOER_DEVICE void store(const Warp& warp, const Job& job, Row row, const int32_t (&ids)[kTurns],
                       const float (&weights)[kTurns], bool padding) {
  const kit::Batch& batch = job.batch;
  if (job.bare) {
    // One test in place of one for each option.
    kit::Batch bare = batch;
    bare.packed = {};
    bare.ids.dtype = MOER_I32;
    each_slot<kTurns>(warp, job, [&](int turn, int slot) {
      bare.store(row.index, slot, ids[turn], weights[turn]);
    });
    return;
  }
  each_slot<kTurns>(warp, job, [&](int turn, int slot) {
    const int32_t logical = padding ? kit::kNoExpert : ids[turn];
    const int32_t physical = batch.store_routed(row.index, slot, logical, weights[turn]);
    if (batch.expert_load && physical != kit::kNoExpert) {
      Warp::add_one(batch.expert_load.row<int32_t>(physical));
    }
  });
  MOER_NO_UNROLL
  for (int shared = warp.lane(); shared < batch.routing.num_fused_shared_experts;
       shared += Warp::kWidth) {
    batch.store_shared(row.index, shared, padding);
  }
}

template <class Selector, class Warp>
MOER_DEVICE void run_steps(const Warp& warp, const Job& job, int64_t local) {
  constexpr int kTurns = Selector::kTurns;
  const kit::Batch& batch = job.batch;
  const Row row{local, job.first_row + local};

  if (job.gate_bias != nullptr || job.logits_out) finish_logits(warp, job, row);
  Picks<kTurns> picks{};
  float weights[kTurns] = {};
  const bool padding = !job.bare && batch.is_padding(row.index);
  if (!padding) {
    const bool given = batch.ids_are_given();
    if (!given || needs_whole_softmax(job)) picks = Selector(warp, job).select(row);
    if (given) {
      each_slot<kTurns>(warp, job, [&](int turn, int slot) {
        picks.ids[turn] = batch.given_id(row.index, slot);
      });
    }
    if (!picks.scored) score_picks(warp, job, row, picks);
    weigh(warp, job, picks, weights);
  }
  store(warp, job, row, picks.ids, weights, padding);
}

// Routes row `local` of the job, by a kernel that with_kernel gave.
template <class Kernel, class Warp>
MOER_DEVICE void route_row(const Warp& warp, const Job& job, int64_t local) {
  if constexpr (Kernel::kKeys == kGeneral) {
    run_steps<GeneralRow<Warp>>(warp, job, local);
  } else if constexpr (Kernel::kKind == Kind::kAny) {
    run_steps<RegisterRow<Warp, Kernel::kKeys, false>>(warp, job, local);
  } else {
    const Job known = knowing_kind<Kernel::kKind>(job, Kernel::kKeys * Warp::kWidth);
    run_steps<RegisterRow<Warp, Kernel::kKeys, true>>(warp, known, local);
  }
}

}  // namespace moe_router::simt
