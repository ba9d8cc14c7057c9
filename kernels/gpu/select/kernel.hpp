// The selection kernel: one warp takes one row through all of docs/routing.md.
#pragma once

#include "gpu/select/general_row.hpp"
#include "gpu/select/register_row.hpp"
#include "gpu/select/store.hpp"
#include "gpu/select/weigh.hpp"

namespace moe_router::simt {

// What is left of the gate after its matrix product.
template <WarpLike Warp>
MOER_DEVICE void finish_logits(const Warp& warp, const SelectJob& job, Row row) {
  auto* logits = job.batch.logits.row<float>(row.local);
  MOER_NO_UNROLL
  for (int expert = warp.lane(); expert < job.batch.routing.num_experts; expert += Warp::kWidth) {
    if (job.gate_bias != nullptr) logits[expert] += job.gate_bias[expert];
    if (job.logits_out) job.logits_out.row<float>(row.index)[expert] = logits[expert];
  }
  warp.sync_warp();
}

// Picker is GeneralRow or RegisterRow.
template <class Picker, WarpLike Warp>
MOER_DEVICE void route_row(const Warp& warp, const SelectJob& job, Row row) {
  constexpr int kSlots = Picker::kSlots;
  const kit::Batch& batch = job.batch;

  if (job.gate_bias != nullptr || job.logits_out) finish_logits(warp, job, row);
  Picks<kSlots> picks{};
  float weights[kSlots] = {};
  const bool padding = !job.plain_stores && batch.is_padding(row.index);
  if (!padding) {
    const bool given = batch.ids_are_given();
    if (!given || needs_whole_softmax(job)) picks = Picker(warp, job, row).pick();
    if (given) {
      each_slot<kSlots>(warp, job,
                        [&](int j, int slot) { picks.ids[j] = batch.given_id(row.index, slot); });
    }
    if (!picks.scored) score_picks(warp, job, row, picks);
    weigh(warp, job, picks, weights);
  }
  store(warp, job, row, picks.ids, weights, padding);
}

template <int kKeysPerLane, Kind kKindOfCall>
struct Select {
  using Job = SelectJob;
  static constexpr int kKeys = kKeysPerLane;
  static constexpr Kind kKind = kKindOfCall;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const int64_t local = int64_t{block.index()} * block.warps() + block.warp();
    if (local >= job.rows) return;
    // Counted in 16 bytes, so that the compiler knows the alignment and reads four words at once.
    const int scratch = block.warp() * (job.layout.scratch_words >> 2) << 2;
    const Row row{local, job.first_row + local, block.shared() + scratch};
    if constexpr (kKeys == kGeneral) {
      route_row<GeneralRow<Block>>(block, job, row);
    } else if constexpr (kKind == Kind::kAny) {
      route_row<RegisterRow<Block, kKeys, false>>(block, job, row);
    } else {
      const Job known = with_constants_of<kKind>(job, kKeys * Block::kWidth);
      route_row<RegisterRow<Block, kKeys, true>>(block, known, row);
    }
  }
};

}  // namespace moe_router::simt
