// Keeping groups and picking, on keys in registers. layout.hpp draws where they lie.
#pragma once

#include "gpu/select/scores.hpp"

namespace moe_router::simt {

// A rank sort of a short list in shared memory: an entry's rank is the count of better ones.
template <WarpLike Warp>
class Ranking {
 public:
  static constexpr int kCapacity = 2 * Warp::kWidth;

  // Starts empty. Lanes sync before reading what others put.
  MOER_DEVICE Ranking(const Warp& warp, uint32_t* scratch) : entries_(scratch) {
    warp.sync_warp();
    unrolled<4>([&](int word) { entries_[4 * warp.lane() + word] = 0; });
    warp.sync_warp();
  }

  // An entry orders by its key, and then by the lower id.
  static MOER_DEVICE uint64_t entry(uint32_t key, int32_t id) {
    return uint64_t{key} << 32 | ~static_cast<uint32_t>(id);
  }
  static MOER_DEVICE int32_t id_of(uint64_t entry) { return static_cast<int32_t>(~entry); }

  MOER_DEVICE void put(int position, uint64_t entry) const {
    entries_[2 * position] = static_cast<uint32_t>(entry);
    entries_[2 * position + 1] = static_cast<uint32_t>(entry >> 32);
  }
  [[nodiscard]] MOER_DEVICE uint64_t at(int position) const {
    return uint64_t{entries_[2 * position + 1]} << 32 | entries_[2 * position];
  }

  // `count` is at least 1.
  [[nodiscard]] MOER_DEVICE int rank(uint64_t entry, int count) const {
    int better = 0;
    int start = 0;
    MOER_NO_UNROLL
    do {
      unrolled<kUnroll>([&](int i) { better += at(start + i) > entry ? 1 : 0; });
      start += kUnroll;
    } while (start < count);
    return better;
  }

 private:
  static constexpr int kUnroll = 8;
  static_assert(2 * kCapacity == ids_offset(Warp::kWidth));

  uint32_t* entries_;
};

// kFull: every lane holds kKeys experts, and the groups divide the lanes.
template <WarpLike Warp, int kKeys, bool kFull>
class RegisterKeys {
 public:
  template <class KeyAt>
  MOER_DEVICE RegisterKeys(const Warp& warp, const SelectJob& job, uint32_t* scratch, KeyAt key_at)
      : warp_(warp), layout_(job.layout), routing_(job.batch.routing), scratch_(scratch) {
    unrolled<kKeys>([&](int j) { keys_[j] = key_at(j); });
  }

  MOER_DEVICE void keep_groups() {
    uint32_t* all_keys = scratch_ + keys_offset(kWidth);
    unrolled<kKeys>([&](int j) { all_keys[expert(j)] = keys_[j]; });
    const Ranking<Warp> ranking(warp_, scratch_);
    const int group = warp_.lane() >> layout_.group_lanes_log2;
    const uint64_t entry = Ranking<Warp>::entry(group_key(all_keys, group), group);
    const bool leads = warp_.lane() == group << layout_.group_lanes_log2;
    if (leads && (kFull || group < routing_.num_expert_group)) ranking.put(group, entry);
    warp_.sync_warp();
    const uint32_t kept_lanes =
        warp_.ballot(ranking.rank(entry, routing_.num_expert_group) < routing_.topk_group);
    unrolled<kKeys>([&](int j) {
      if ((kept_lanes >> lane_that_scored(j) & 1U) == 0) keys_[j] = kOut;
    });
  }

  // The id of slot `lane`. The keys that reach the threshold are seldom many more than k, so they
  // are listed and ranked. Only long ties overflow the list.
  [[nodiscard]] MOER_DEVICE int32_t pick() {
    const uint32_t least = threshold();
    uint32_t votes[kKeys];
    int count = 0;
    unrolled<kKeys>([&](int j) {
      votes[j] = warp_.ballot(keys_[j] >= least);
      count += count_bits(votes[j]);
    });
    if (count > Ranking<Warp>::kCapacity) return pick_in_rounds();

    const Ranking<Warp> ranking(warp_, scratch_);
    int listed = 0;
    unrolled<kKeys>([&](int j) {
      const int position = listed + rank_among(warp_, votes[j]);
      if (keys_[j] >= least) ranking.put(position, Ranking<Warp>::entry(keys_[j], expert(j)));
      listed += count_bits(votes[j]);
    });
    warp_.sync_warp();
    uint32_t* ids = scratch_ + ids_offset(kWidth);
    int start = 0;
    MOER_NO_UNROLL
    do {
      // An unused position is 0, so all of the k or more candidates rank before it.
      const uint64_t entry = ranking.at(start + warp_.lane());
      const int rank = ranking.rank(entry, count);
      if (rank < routing_.top_k) ids[rank] = Ranking<Warp>::id_of(entry);
      start += kWidth;
    } while (start < count);
    warp_.sync_warp();
    return warp_.lane() < routing_.top_k ? static_cast<int32_t>(ids[warp_.lane()]) : kit::kNoExpert;
  }

 private:
  static constexpr int kWidth = Warp::kWidth;

  [[nodiscard]] MOER_DEVICE int expert(int j) const { return j * kWidth + warp_.lane(); }

  // The lanes that share a group each read some of its keys, and all get the group's key.
  [[nodiscard]] MOER_DEVICE uint32_t group_key(const uint32_t* all_keys, int group) const {
    const int lanes = 1 << layout_.group_lanes_log2;
    BestTwo best;
    if constexpr (kFull) {
      unrolled<kKeys>([&](int j) { best.add(all_keys[warp_.lane() * kKeys + j]); });
    } else {
      const int start =
          group * layout_.group_size + (warp_.lane() & (lanes - 1)) * layout_.group_keys_per_lane;
      const int group_end = smaller((group + 1) * layout_.group_size, routing_.num_experts);
      const int end = smaller(start + layout_.group_keys_per_lane, group_end);
      MOER_UNROLL_4
      for (int i = start; i < end; ++i) best.add(all_keys[i]);
    }
    MOER_NO_UNROLL
    for (int bit = 1; bit < lanes; bit *= 2) {
      const uint32_t first = warp_.shuffle_xor(best.first, bit);
      const uint32_t second = warp_.shuffle_xor(best.second, bit);
      best.add(first);
      best.second = larger(best.second, second);
    }
    return best.group_key(routing_);
  }

  // A lane that scored this expert's group; any lane for an absent expert.
  [[nodiscard]] MOER_DEVICE int lane_that_scored(int j) const {
    if constexpr (kFull) return static_cast<int>(static_cast<unsigned>(expert(j)) / kKeys);
    return (layout_.group_divisor.quotient(expert(j)) << layout_.group_lanes_log2) % kWidth;
  }

  // A key that at least k experts reach: the k-th of the lanes' best keys.
  [[nodiscard]] MOER_DEVICE uint32_t threshold() const {
    uint32_t own = kOut;
    unrolled<kKeys>([&](int j) { own = larger(own, keys_[j]); });
    constexpr int kMostRounds = 8;
    return larger(routing_.top_k <= kMostRounds ? kth_in_rounds(own) : kth_by_rank(own), kOut + 1);
  }

  // Equal keys count once, which can only lower it.
  [[nodiscard]] MOER_DEVICE uint32_t kth_in_rounds(uint32_t own) const {
    uint32_t best = warp_.max(own);
    MOER_NO_UNROLL
    for (int round = 1; round < routing_.top_k; ++round) best = warp_.max(own < best ? own : kOut);
    return best;
  }

  // Its time does not grow with k, where each round above waits for the one before.
  [[nodiscard]] MOER_DEVICE uint32_t kth_by_rank(uint32_t own) const {
    uint32_t* all = scratch_ + ids_offset(kWidth);
    all[warp_.lane()] = own;
    warp_.sync_warp();
    int better = 0;
    unrolled<kWidth>([&](int lane) { better += all[lane] > own ? 1 : 0; });
    return warp_.min(better < routing_.top_k ? own : ~0U);
  }

  [[nodiscard]] MOER_DEVICE int32_t pick_in_rounds() {
    int32_t picked = kit::kNoExpert;
    MOER_NO_UNROLL
    for (int slot = 0; slot < routing_.top_k; ++slot) {
      Best best;
      unrolled<kKeys>([&](int j) { best.add(keys_[j], expert(j)); });
      const int32_t winner = best.id_across(warp_);
      unrolled<kKeys>([&](int j) { keys_[j] = expert(j) == winner ? kOut : keys_[j]; });
      picked = warp_.lane() == slot ? winner : picked;
    }
    return picked;
  }

  const Warp& warp_;
  const SelectLayout& layout_;
  const moer_routing& routing_;
  uint32_t* scratch_;
  uint32_t keys_[kKeys];
};

}  // namespace moe_router::simt
