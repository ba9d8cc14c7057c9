// The plan of a decode step, whose time does not grow with the experts. A thread takes a slot, and
// compares its run with that of every other slot, a warp's worth in each instruction:
//
//              warp 0   warp 1   ...       in shared memory, each word a vote of that warp's lanes
//   bit 0      0110..   1010..             a bit of each slot's run
//   bit 1      1100..   0001..
//    ...
//   leaders    1101..   0100..             the slots that start a block of B rows
//
// A slot's row is B for each leader in an earlier run, plus its rank in its own run.
#pragma once

#include "gpu/dispatch/outputs.hpp"
#include "gpu/divisor.hpp"
#include "gpu/elements.hpp"

namespace moe_router::simt {

// Every block plans all slots, and writes its own share of the rows.
struct PlanFewSlots {
  static constexpr int kWarps = 8;
  static constexpr int kBitsPerStep = 3;
  static constexpr int kMaxBits = 15;
  static constexpr int kSharedWords = (kMaxBits + 1) * kWarps;
  static_assert(MOER_MAX_PLAN_EXPERTS + 1 < 1 << kMaxBits && kMaxBits % kBitsPerStep == 0);

  struct Job {
    PlanOutputs plan;
    Divisor width, block_size;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const PlanOutputs& plan = job.plan;
    const kit::PlanBatch& batch = plan.batch;
    const int slot = thread_of(block);
    const bool has_slot = slot < batch.slots;
    const int token = job.width.quotient(slot);
    const int column = job.width.remainder(slot);

    // The padding is written while the id is on its way. Widening the id first would wait for it.
    const bool wide = batch.ids.dtype == MOER_I64;
    const int32_t narrow_id = has_slot && !wide ? batch.ids.row<int32_t>(token)[column] : 0;
    const int64_t wide_id = has_slot && wide ? batch.ids.row<int64_t>(token)[column] : 0;
    const Shares own = plan.pad(block);
    const int32_t run = has_slot ? plan.run_of(narrow_id + wide_id) : kNoRun;
    // A slot without a run sorts last.
    const int32_t key = run == kNoRun ? plan.runs : run;
    MOER_NO_UNROLL
    for (int first = 0; first < plan.run_bits; first += kBitsPerStep) {
      unrolled<kBitsPerStep>([&](int i) { vote(block, first + i, (key >> (first + i) & 1) != 0); });
    }
    block.sync_block();

    const bool warp_has_slots = block.warp() * Block::kWidth < batch.slots;
    const Comparison others = warp_has_slots ? compare(block, plan, key) : Comparison{};
    int rank = 0;
    unrolled<kWarps>([&](int warp) {
      const uint32_t lanes_before = warp == block.warp() ? (1U << block.lane()) - 1 : ~0U;
      if (warp <= block.warp()) rank += count_bits(others.equal[warp] & lanes_before);
    });
    const int block_in_run = job.block_size.quotient(rank);
    const bool leads = run != kNoRun && job.block_size.remainder(rank) == 0;
    vote(block, kMaxBits, leads);
    block.sync_block();

    const int blocks_before = count_leaders(block, others.less);
    const int32_t row = run == kNoRun ? -1 : blocks_before * batch.block_size + rank;
    if (has_slot && batch.slot_rows && block.index() == 0) {
      batch.slot_rows.row<int32_t>(token)[column] = row;
    }
    if (run != kNoRun && own.rows.holds(row)) *batch.sorted_slots.row<int32_t>(row) = slot;
    if (leads && own.blocks.holds(blocks_before + block_in_run)) {
      *batch.block_experts.row<int32_t>(blocks_before + block_in_run) = plan.expert_of(run);
    }
    store_runs(block, plan);
  }

 private:
  using Votes = uint32_t[kWarps];

  // The slots whose run is below a given one, and those in it.
  struct Comparison {
    Votes less, equal;
  };

  template <BlockLike Block>
  static MOER_DEVICE void vote(const Block& block, int line, bool yes) {
    const uint32_t votes = block.ballot(yes);
    if (block.lane() == 0) block.shared()[line * kWarps + block.warp()] = votes;
  }

  // Calls step(warp, its votes).
  template <BlockLike Block, class Step>
  static MOER_DEVICE void each_vote(const Block& block, int line, Step step) {
    unrolled<kWarps / 4>([&](int i) {
      const Vector four = reinterpret_cast<const Vector*>(block.shared())[line * kWarps / 4 + i];
      unrolled<4>([&](int j) { step(4 * i + j, four.words[j]); });
    });
  }

  // From the lowest bit up, so that the highest bit which differs decides.
  template <BlockLike Block>
  static MOER_DEVICE Comparison compare(const Block& block, const PlanOutputs& plan, int32_t run) {
    Comparison found{};
    unrolled<kWarps>([&](int warp) { found.equal[warp] = ~0U >> (32 - Block::kWidth); });
    MOER_NO_UNROLL
    for (int first = 0; first < plan.run_bits; first += kBitsPerStep) {
      unrolled<kBitsPerStep>([&](int i) {
        const uint32_t own = 0U - (static_cast<uint32_t>(run) >> (first + i) & 1U);
        each_vote(block, first + i, [&](int warp, uint32_t theirs) {
          found.less[warp] = (own & ~theirs) | (~(own ^ theirs) & found.less[warp]);
          found.equal[warp] &= ~(own ^ theirs);
        });
      });
    }
    return found;
  }

  template <BlockLike Block>
  static MOER_DEVICE int count_leaders(const Block& block, const Votes& among) {
    int count = 0;
    each_vote(block, kMaxBits,
              [&](int warp, uint32_t leaders) { count += count_bits(leaders & among[warp]); });
    return count;
  }

  // A thread takes an expert. Without counts and offsets, only the first and the last matter. The
  // last threads take them, which often have no slot.
  template <BlockLike Block>
  static MOER_DEVICE void store_runs(const Block& block, const PlanOutputs& plan) {
    const kit::PlanBatch& batch = plan.batch;
    const int threads = block.blocks() * threads_of(block);
    const int64_t step = batch.counts || batch.offsets ? 1 : larger(batch.num_experts - 1, 1);
    MOER_NO_UNROLL
    for (int64_t expert =
             (threads - 1 - block.index() * threads_of(block) - thread_of(block)) * step;
         expert < batch.num_experts; expert += threads * step) {
      const int32_t run = static_cast<int32_t>(expert) + (batch.empty_first ? 1 : 0);
      const Comparison slots = compare(block, plan, run);
      uint32_t count = 0;
      unrolled<kWarps>([&](int warp) { count += count_bits(slots.equal[warp]); });
      const int start = count_leaders(block, slots.less) * batch.block_size;
      plan.store_run(run, count, start,
                     start + count_leaders(block, slots.equal) * batch.block_size);
    }
  }
};

}  // namespace moe_router::simt
