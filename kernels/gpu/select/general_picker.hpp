// From logits to picks for any E, k and groups, with the keys in shared memory. A lane owns the
// experts and the groups whose number is its own modulo kWidth.
#pragma once

#include "gpu/select/scores.hpp"

namespace moe_router::simt {

template <WarpLike Warp>
class GeneralPicker {
 public:
  static constexpr int kSlots = MOER_MAX_TOP_K / Warp::kWidth;

  MOER_DEVICE GeneralPicker(const Warp& warp, const SelectJob& job, Token token)
      : warp_(warp), job_(job), token_(token), routing_(job.batch.routing) {}

  // Leaves the ids unset if they are `given`.
  [[nodiscard]] MOER_DEVICE Picks<kSlots> pick(bool given) const {
    Picks<kSlots> picks{};
    each_loaded(token_.logits, [&](int expert, float z) { key(expert) = kit::bits_of(z); });
    if (needs_whole_softmax(job_)) picks.softmax = softmax();
    if (given) return picks;
    make_keys(picks.softmax);
    if (job_.layout.group_size != 0) keep_groups();
    pick_in_rounds(picks.ids);
    return picks;
  }

 private:
  static constexpr int kWidth = Warp::kWidth;

  [[nodiscard]] MOER_DEVICE uint32_t& key(int expert) const {
    return token_.scratch[scratch_index(expert)];
  }
  [[nodiscard]] MOER_DEVICE uint32_t& group_key(int group) const {
    return token_.scratch[scratch_index(routing_.num_experts) + group];
  }

  template <class Step>
  MOER_DEVICE void each_own(int count, Step step) const {
    MOER_NO_UNROLL
    for (int i = warp_.lane(); i < count; i += kWidth) step(i);
  }

  // Calls step(expert, its cleaned element) for the lane's experts, with many loads in flight.
  template <class Step>
  MOER_DEVICE void each_loaded(const kit::View& vector, Step step) const {
    constexpr int kInFlight = 16;
    MOER_NO_UNROLL
    for (int first = warp_.lane(); first < routing_.num_experts; first += kInFlight * kWidth) {
      const auto holds = [&](int i) { return i * kWidth < routing_.num_experts - first; };
      uint32_t bits[kInFlight];
      with_elements(vector, [&](auto* elements) {
        const auto* own = elements + first * vector.stride;
        unrolled<kInFlight>(
            [&](int i) { bits[i] = holds(i) ? own[i * kWidth * vector.stride] : 0U; });
      });
      float values[kInFlight];
      widen(vector.dtype, bits, values);
      unrolled<kInFlight>([&](int i) {
        if (holds(i)) step(first + i * kWidth, Exact::clean(values[i]));
      });
    }
  }

  // Until make_keys is done, a key's word holds the logit, and then the score.
  [[nodiscard]] MOER_DEVICE float value(int expert) const { return kit::float_of(key(expert)); }

  [[nodiscard]] MOER_DEVICE Softmax softmax() const {
    float highest = kit::kLowest;
    each_own(routing_.num_experts,
             [&](int expert) { highest = larger(highest, capped(routing_, value(expert))); });
    highest = highest_of(warp_, highest);
    OrderedSum<Warp> sum;
    each_own(routing_.num_experts, [&](int expert) {
      sum.add(expert / kWidth, Exact::softmax_term(capped(routing_, value(expert)), highest));
    });
    return {highest, Exact::softmax_factor(sum.total(warp_, routing_.num_experts))};
  }

  MOER_DEVICE void make_keys(const Softmax& softmax) const {
    const bool scored = job_.layout.keys_are_scores;
    if (scored) {
      each_own(routing_.num_experts, [&](int expert) {
        key(expert) = kit::bits_of(score(routing_, softmax, capped(routing_, value(expert))));
      });
    }
    if (!token_.bias) {
      return each_own(routing_.num_experts,
                      [&](int expert) { key(expert) = kit::ordered_bits(value(expert)); });
    }
    each_loaded(token_.bias, [&](int expert, float bias) {
      key(expert) = kit::ordered_bits(scored ? value(expert) + bias
                                             : Exact::biased_logit(value(expert), bias));
    });
  }

  template <class Test>
  [[nodiscard]] MOER_DEVICE int count_groups(Test test) const {
    uint32_t count = 0;
    each_own(routing_.num_expert_group, [&](int group) { count += test(group) ? 1 : 0; });
    return static_cast<int>(warp_.sum(count));
  }

  // Thousands of groups may be kept, so this is a radix select: it finds the key of the last kept
  // group bit by bit, and then that group's number, which breaks ties.
  MOER_DEVICE void keep_groups() const {
    const int size = job_.layout.group_size;
    warp_.sync_warp();
    each_own(routing_.num_expert_group, [&](int group) {
      BestTwo best;
      MOER_UNROLL_4
      for (int i = 0; i < size; ++i) best.add(key(group * size + i));
      group_key(group) = best.group_key(routing_);
    });

    uint32_t threshold = 0;
    MOER_NO_UNROLL
    for (uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
      const auto reaches = [&](int group) { return group_key(group) >= (threshold | bit); };
      if (count_groups(reaches) >= routing_.topk_group) threshold |= bit;
    }
    const auto is_kept = [&](int group, int last) {
      return group_key(group) > threshold || (group_key(group) == threshold && group <= last);
    };
    int last = 0;
    MOER_NO_UNROLL
    for (int bit = MOER_MAX_EXPERTS / 2; bit != 0; bit /= 2) {
      const auto kept_before = [&](int group) { return is_kept(group, (last | bit) - 1); };
      if (count_groups(kept_before) < routing_.topk_group) last |= bit;
    }

    warp_.sync_warp();
    each_own(routing_.num_experts, [&](int expert) {
      if (!is_kept(expert / size, last)) key(expert) = kOut;
    });
  }

  [[nodiscard]] MOER_DEVICE Best own_best() const {
    Best best;
    MOER_UNROLL_4
    for (int expert = warp_.lane(); expert < routing_.num_experts; expert += kWidth) {
      best.add(key(expert), expert);
    }
    return best;
  }

  MOER_DEVICE void pick_in_rounds(int32_t (&ids)[kSlots]) const {
    Best best = own_best();
    MOER_NO_UNROLL
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      const int32_t winner = best.id_across(warp_);
      unrolled<kSlots>(
          [&](int j) { ids[j] = slot == j * kWidth + warp_.lane() ? winner : ids[j]; });
      if (winner == best.id) {
        key(winner) = kOut;
        best = own_best();
      }
    }
  }

  const Warp& warp_;
  const SelectJob& job_;
  Token token_;
  const moer_routing& routing_;
};

}  // namespace moe_router::simt
