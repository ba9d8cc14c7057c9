// Steps 2 to 6 for any E, k and groups, with the keys in scratch. A lane owns the experts and the
// groups whose number is its own modulo kWidth.
#pragma once

#include "gpu/scores.hpp"

namespace moe_router::simt {

template <class Warp>
class GeneralRow {
 public:
  static constexpr int kTurns = MOER_MAX_TOP_K / Warp::kWidth;

  MOER_DEVICE GeneralRow(const Warp& warp, const Job& job)
      : warp_(warp), job_(job), routing_(job.batch.routing) {}

  // Leaves the ids unset if the caller gives them.
  [[nodiscard]] MOER_DEVICE Picks<kTurns> select(Row row) const {
    Picks<kTurns> picks{};
    if (needs_whole_softmax(job_)) picks.softmax = softmax(row);
    if (job_.batch.ids_are_given()) return picks;
    make_keys(row, picks.softmax);
    if (job_.plan.group_size != 0) keep_groups();
    pick(picks.ids);
    return picks;
  }

 private:
  static constexpr int kWidth = Warp::kWidth;

  [[nodiscard]] MOER_DEVICE uint32_t& key(int expert) const {
    return warp_.scratch()[scratch_index(expert)];
  }
  [[nodiscard]] MOER_DEVICE uint32_t& group_key(int group) const {
    return warp_.scratch()[scratch_index(routing_.num_experts) + group];
  }

  template <class Step>
  MOER_DEVICE void each_own(int count, Step step) const {
    MOER_NO_UNROLL
    for (int i = warp_.lane(); i < count; i += kWidth) step(i);
  }

  [[nodiscard]] MOER_DEVICE Softmax softmax(Row row) const {
    float highest = kit::kLowest;
    each_own(routing_.num_experts, [&](int expert) {
      const float z = capped(routing_, clean_logit(job_, row, expert));
      key(expert) = kit::bits_of(z);
      highest = larger(highest, z);
    });
    highest = highest_of(warp_, highest);
    OrderedSum<Warp> sum;
    each_own(routing_.num_experts, [&](int expert) {
      sum.add(expert / kWidth, Exact::softmax_term(kit::float_of(key(expert)), highest));
    });
    return {highest, Exact::softmax_factor(sum.total(warp_, routing_.num_experts))};
  }

  MOER_DEVICE void make_keys(Row row, const Softmax& softmax) const {
    const kit::View& bias = job_.batch.correction_bias;
    each_own(routing_.num_experts, [&](int expert) {
      const float steer = bias ? bias.number(expert) : 0.0F;
      float value = clean_logit(job_, row, expert);
      if (job_.plan.keys_are_scores) {
        value = score(routing_, softmax, capped(routing_, value)) + Exact::clean(steer);
      }
      key(expert) = kit::ordered_bits(value);
    });
  }

  template <class Test>
  [[nodiscard]] MOER_DEVICE int count_groups(Test test) const {
    uint32_t count = 0;
    each_own(routing_.num_expert_group, [&](int group) { count += test(group) ? 1 : 0; });
    return static_cast<int>(warp_.sum(count));
  }

  // Thousands of groups may be kept, so the cut is found bit by bit and not group by group: the
  // key of the last group kept, and then its number among the groups with that key.
  MOER_DEVICE void keep_groups() const {
    const int size = job_.plan.group_size;
    warp_.sync();
    each_own(routing_.num_expert_group, [&](int group) {
      BestTwo best;
      MOER_UNROLL_4
      for (int i = 0; i < size; ++i) best.add(key(group * size + i));
      group_key(group) = best.group_key(routing_);
    });

    uint32_t cut = 0;
    MOER_NO_UNROLL
    for (uint32_t bit = 1U << 31; bit != 0; bit /= 2) {
      const auto reaches = [&](int group) { return group_key(group) >= (cut | bit); };
      if (count_groups(reaches) >= routing_.topk_group) cut |= bit;
    }
    const auto is_kept = [&](int group, int last) {
      return group_key(group) > cut || (group_key(group) == cut && group <= last);
    };
    int last = 0;
    MOER_NO_UNROLL
    for (int bit = MOER_MAX_EXPERTS / 2; bit != 0; bit /= 2) {
      const auto kept_before = [&](int group) { return is_kept(group, (last | bit) - 1); };
      if (count_groups(kept_before) < routing_.topk_group) last |= bit;
    }

    warp_.sync();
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

  MOER_DEVICE void pick(int32_t (&ids)[kTurns]) const {
    Best best = own_best();
    MOER_NO_UNROLL
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      const int32_t winner = best.id_across(warp_);
      MOER_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        ids[turn] = slot == turn * kWidth + warp_.lane() ? winner : ids[turn];
      }
      if (winner == best.id) {
        key(winner) = kOut;
        best = own_best();
      }
    }
  }

  const Warp& warp_;
  const Job& job_;
  const moer_routing& routing_;
};

}  // namespace moe_router::simt
