// The steps of docs/routing.md for one token, with the bits of every other backend. The kit reads
// the tensors, and does the arithmetic and the steps on single slots. Replace the loops.
#pragma once

#include "moe_router/kit/route_batch.hpp"

namespace acme {

namespace kit = moe_router::kit;
using kit::Exact;

// The floats of workspace that one block needs: a key for each expert and each group.
inline int64_t scratch_floats(const moer_routing& routing) {
  return routing.num_experts + routing.num_expert_group;
}

class Token {
 public:
  MOER_INLINE Token(const kit::Batch& batch, int64_t token)
      : batch_(batch), routing_(batch.routing), token_(token) {
    if (routing_.scoring_func != MOER_SCORING_SOFTMAX) return;
    for (int e = 0; e < routing_.num_experts; ++e) highest_ = ::fmaxf(highest_, capped(e));
    factor_ = Exact::softmax_factor(kit::ordered_sum(
        routing_.num_experts, [&](int e) { return Exact::softmax_term(capped(e), highest_); }));
  }

  MOER_INLINE void route(float* scratch) const {
    const bool padding = batch_.is_padding(token_);
    int32_t ids[MOER_MAX_TOP_K];
    if (padding || batch_.ids_are_given()) {
      for (int slot = 0; slot < routing_.top_k; ++slot) {
        ids[slot] = padding ? kit::kNoExpert : batch_.given_id(token_, slot);
      }
    } else {
      pick(scratch, ids);
    }
    weigh_and_store(ids);
    for (int shared = 0; shared < routing_.num_fused_shared_experts; ++shared) {
      batch_.store_shared(token_, shared, padding);
    }
  }

 private:
  // No key is NaN, so NaN can mark what is out.
  static MOER_INLINE float out() { return kit::float_of(kit::kNanBits); }
  static MOER_INLINE bool is_out(float key) { return kit::bits_of(key) == kit::kNanBits; }

  // The first of the highest keys that are not out, passing over index `except`.
  static MOER_INLINE int best(const float* keys, int count, int except = -1) {
    int found = -1;
    for (int i = 0; i < count; ++i) {
      if (i != except && !is_out(keys[i]) && (found < 0 || keys[i] > keys[found])) found = i;
    }
    return found;
  }

  [[nodiscard]] MOER_INLINE float cleaned(int expert) const {
    return Exact::clean(batch_.logits.number(token_, expert));
  }
  [[nodiscard]] MOER_INLINE float capped(int expert) const {
    const float cap = routing_.logit_softcap;
    return cap > 0 ? Exact::softcap(cleaned(expert), cap) : cleaned(expert);
  }
  [[nodiscard]] MOER_INLINE float score(int expert) const {
    return routing_.scoring_func == MOER_SCORING_SOFTMAX
               ? Exact::softmax_term(capped(expert), highest_) * factor_
               : Exact::score(routing_.scoring_func, capped(expert));
  }

  MOER_INLINE void drop_groups(float* keys, float* groups) const {
    const int size = routing_.num_experts / routing_.num_expert_group;
    const bool sums_two = routing_.group_score == MOER_GROUP_SCORE_TOP2_SUM && size > 1;
    const float* own = keys;
    for (int group = 0; group < routing_.num_expert_group; ++group, own += size) {
      const int first = best(own, size);
      groups[group] = sums_two ? own[first] + own[best(own, size, first)] : own[first];
    }
    // The best groups leave the list, and those still on it are dropped.
    for (int kept = 0; kept < routing_.topk_group; ++kept) {
      groups[best(groups, routing_.num_expert_group)] = out();
    }
    for (int e = 0; e < routing_.num_experts; ++e) {
      if (!is_out(groups[e / size])) keys[e] = out();
    }
  }

  MOER_INLINE void pick(float* keys, int32_t* ids) const {
    for (int e = 0; e < routing_.num_experts; ++e) {
      const float bias =
          batch_.correction_bias ? Exact::clean(batch_.correction_bias.number(e)) : 0;
      keys[e] = kit::keys_are_scores(routing_) ? score(e) + bias : cleaned(e);
    }
    if (routing_.num_expert_group > 1) drop_groups(keys, keys + routing_.num_experts);
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      ids[slot] = best(keys, routing_.num_experts);
      keys[ids[slot]] = out();
    }
  }

  MOER_INLINE void weigh_and_store(const int32_t* ids) const {
    const bool over_picks =
        routing_.scoring_func == MOER_SCORING_SOFTMAX && routing_.renormalize != 0;
    float highest = kit::kLowest;
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      if (ids[slot] != kit::kNoExpert) highest = ::fmaxf(highest, capped(ids[slot]));
    }
    const auto term = [&](int slot) {
      if (ids[slot] == kit::kNoExpert) return 0.0F;
      return over_picks ? Exact::softmax_term(capped(ids[slot]), highest) : score(ids[slot]);
    };
    const float sum = kit::ordered_sum(routing_.top_k, term);
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      // To serve expert_load, add one to the id that this returns, atomically.
      static_cast<void>(
          batch_.store_routed(token_, slot, ids[slot], Exact::weight(routing_, term(slot), sum)));
    }
  }

  const kit::Batch& batch_;
  const moer_routing& routing_;
  int64_t token_;
  float highest_ = kit::kLowest;  // this and the next are the softmax's
  float factor_ = 0;
};

}  // namespace acme
