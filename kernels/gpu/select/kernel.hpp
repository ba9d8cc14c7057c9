// The selection kernel: one warp takes one token through all of docs/routing.md.
#pragma once

#include "gpu/select/general_picker.hpp"
#include "gpu/select/register_picker.hpp"
#include "gpu/select/store.hpp"
#include "gpu/select/weigh.hpp"

namespace moe_router::simt {

// Picker is GeneralPicker or RegisterPicker.
template <class Picker, WarpLike Warp>
MOER_DEVICE void route_token(const Warp& warp, const SelectJob& job, Token token) {
  constexpr int kSlots = Picker::kSlots;
  const kit::Batch& batch = job.batch;

  // The picker starts its loads first, so that they and the padding's share one wait.
  const Picker picker(warp, job, token);
  const bool padding = batch.is_padding(token.index);
  Picks<kSlots> picks{};
  float weights[kSlots] = {};
  Weigher weigher;
  if (padding) {
    unrolled<kSlots>([&](int j) { picks.ids[j] = kit::kNoExpert; });
  } else {
    const bool given = batch.is_forced(token.index);
    if (!given || needs_whole_softmax(job)) picks = picker.pick(given);
    if (given) {
      each_slot<kSlots>(warp, job,
                        [&](int j, int slot) { picks.ids[j] = batch.given_id(token.index, slot); });
    }
    weigher = weigh(warp, job, token, picks, weights);
  }
  if (job.plain_stores) {
    store_plain(warp, job, token, picks.ids, weights);
  } else {
    store(warp, job, token, picks.ids, weights, weigher, padding);
  }
}

template <int kKeysPerLane, Kind kKindOfCall>
struct Select {
  using Job = SelectJob;
  static constexpr int kKeys = kKeysPerLane;
  static constexpr Kind kKind = kKindOfCall;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    if constexpr (kKeys == kGeneral) {
      route_tokens<GeneralPicker<Block>>(block, job);
    } else if constexpr (kKind == Kind::kAny) {
      route_tokens<RegisterPicker<Block, kKeys, false>>(block, job);
    } else {
      route_tokens<RegisterPicker<Block, kKeys, true>>(
          block, with_constants_of<kKind>(job, kKeys * Block::kWidth));
    }
  }

 private:
  template <class Picker, BlockLike Block>
  static MOER_DEVICE void route_tokens(const Block& block, const Job& job) {
    const int64_t first = int64_t{block.index()} * job.tokens_per_block;
    const auto tokens =
        static_cast<int>(smaller<int64_t>(job.tokens - first, job.tokens_per_block));
    if (__builtin_expect(job.sums.parts != 0, 0)) {
      MOER_NO_UNROLL
      for (int i = 0; i < tokens; ++i)
        finish_gate(block, job, first + i, token_of(block, job, first, i));
      block.sync_block();
    }
    if (block.warp() < tokens)
      route_token<Picker>(block, job, token_of(block, job, first, block.warp()));
  }

  // The token of a warp. After a gate, a register kernel hands its inputs on through shared memory,
  // which saves a trip. The general kernel's may not fit there.
  template <BlockLike Block>
  static MOER_DEVICE Token token_of(const Block& block, const Job& job, int64_t first, int warp) {
    const int64_t index = job.first_token + first + warp;
    // Counted in 16 bytes, so that the compiler knows the alignment and reads four words at once.
    uint32_t* scratch = block.shared() + (warp * (job.layout.scratch_words >> 2) << 2);
    if (kKeys == kGeneral || job.sums.parts == 0) {
      const kit::View logits{start_of_row(job.batch.logits, first + warp), 1,
                             job.batch.logits.dtype};
      return {index, scratch, logits, job.batch.bias_of(index)};
    }
    return {index,
            scratch,
            {scratch + logits_offset(Block::kWidth, kKeys), 1, MOER_F32},
            {scratch + keys_offset(Block::kWidth), 1, MOER_F32}};
  }

  // The whole block turns the gate's sums into a token's logits.
  template <BlockLike Block>
  static MOER_DEVICE void finish_gate(const Block& block, const Job& job, int64_t in_job,
                                      const Token& token) {
    const kit::View bias = job.batch.bias_of(token.index);
    const bool has_bias = kKeys != kGeneral && job.batch.routing.use_correction_bias != 0 && bias;
    MOER_NO_UNROLL
    for (int column = thread_of(block); column < job.sums.columns; column += threads_of(block)) {
      const bool copies_bias = has_bias && column < job.batch.routing.num_experts;
      const uint32_t bias_bits = copies_bias ? load_bits(bias, column) : 0U;
      const float logit = job.sums.logit(in_job, column);
      *token.logits.row<float>(column) = logit;
      if (copies_bias) *token.bias.row<float>(column) = widen(bias.dtype, bias_bits);
      if (job.logits_out) job.logits_out.row<float>(token.index)[column] = logit;
    }
  }
};

}  // namespace moe_router::simt
