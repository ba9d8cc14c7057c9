// The selection kernel: one warp takes one row through all of docs/routing.md.
#pragma once

#include "gpu/select/general_row.hpp"
#include "gpu/select/register_row.hpp"
#include "gpu/select/store.hpp"
#include "gpu/select/weigh.hpp"

namespace moe_router::simt {

// The whole block turns the gate's sums into its rows' logits.
template <BlockLike Block>
MOER_DEVICE void finish_logits(const Block& block, const SelectJob& job, int64_t first) {
  MOER_NO_UNROLL
  for (int64_t row = first; row < smaller(first + job.rows_per_block, job.rows); ++row) {
    job.sums.finish_row(block, row, [&](int column, float logit) {
      job.batch.logits.row<float>(row)[column] = logit;
      if (job.logits_out) job.logits_out.row<float>(job.first_row + row)[column] = logit;
    });
  }
  block.sync_block();
}

// Picker is GeneralRow or RegisterRow.
template <class Picker, WarpLike Warp>
MOER_DEVICE void route_row(const Warp& warp, const SelectJob& job, Row row) {
  constexpr int kSlots = Picker::kSlots;
  const kit::Batch& batch = job.batch;

  // The picker starts its loads first, so that they and the padding's share one wait.
  const Picker picker(warp, job, row);
  const bool padding = batch.is_padding(row.index);
  Picks<kSlots> picks{};
  float weights[kSlots] = {};
  Weigher weigher;
  if (padding) {
    unrolled<kSlots>([&](int j) { picks.ids[j] = kit::kNoExpert; });
  } else {
    const bool given = batch.is_forced(row.index);
    if (!given || needs_whole_softmax(job)) picks = picker.pick(given);
    if (given) {
      each_slot<kSlots>(warp, job,
                        [&](int j, int slot) { picks.ids[j] = batch.given_id(row.index, slot); });
    }
    weigher = weigh(warp, job, row, picks, weights);
  }
  if (job.plain_stores) {
    store_plain(warp, job, row, picks.ids, weights);
  } else {
    store(warp, job, row, picks.ids, weights, weigher, padding);
  }
}

template <int kKeysPerLane, Kind kKindOfCall>
struct Select {
  using Job = SelectJob;
  static constexpr int kKeys = kKeysPerLane;
  static constexpr Kind kKind = kKindOfCall;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const int64_t first = int64_t{block.index()} * job.rows_per_block;
    if (__builtin_expect(job.sums.parts != 0, 0)) finish_logits(block, job, first);
    const int64_t local = first + block.warp();
    if (block.warp() >= job.rows_per_block || local >= job.rows) return;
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
