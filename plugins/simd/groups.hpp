// Step 5: keeps the best groups' keys.
#pragma once

#include <bit>
#include <numeric>

#include "simd/network.hpp"
#include "simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// The best K keys of one group, in each lane. Reads up to a vector past the group.
template <int K>
MOER_INLINE Lists<K> best_of_group(const int32_t* keys, int size) {
  const Ints none = hn::Set(kInts, kNoKey);
  const int last = (size - 1) / kLanes * kLanes;
  Lists<K> best;
  best.at[K - 1] = none;
  best.at[0] = hn::IfThenElse(hn::FirstN(kInts, size - last), hn::LoadU(kInts, keys + last), none);
  for (int offset = 0; offset < last; offset += kLanes) {
    Ints next = hn::LoadU(kInts, keys + offset);
    order(best.at[0], next);
    if constexpr (K == 2) best.at[1] = hn::Max(best.at[1], next);
  }
  return best;
}

// Scores each group by the sum of its best K keys.
template <int K>
MOER_INLINE void score_groups(const int32_t* keys, int groups, int size, int32_t* group_keys) {
  for (int first = 0; first < groups; first += kLanes) {
    const int count = std::min(kLanes, groups - first);
    Lists<K> best[kLanes];
    for (int i = 0; i < count; ++i) best[i] = best_of_group<K>(keys + (first + i) * size, size);
    merge_lanes(best, count);
    Ints score = best[0].at[0];
    if constexpr (K == 2) score = key_of(hn::Add(value_of(score), value_of(best[0].at[1])));
    hn::Store(score, kInts, group_keys + first);
  }
}

// A bit for each group that fewer than `kept` others beat.
MOER_INLINE uint64_t count_ranks(const int32_t* group_keys, int groups, int kept) {
  uint64_t bits = 0;
  for (int first = 0; first < groups; first += kLanes) {
    const Ints own = hn::Load(kInts, group_keys + first);
    const Ints own_id = hn::Iota(kInts, first);
    Ints other_id = hn::Zero(kInts);
    Ints room = hn::Set(kInts, kept);
    for (int other = 0; other < groups; ++other) {
      // An earlier group wins a tie: to it, this key is one lower.
      const Ints bar = hn::Add(own, hn::VecFromMask(kInts, hn::Lt(other_id, own_id)));
      room = hn::Add(room, hn::VecFromMask(kInts, hn::Gt(hn::Set(kInts, group_keys[other]), bar)));
      other_id = hn::Add(other_id, hn::Set(kInts, 1));
    }
    uint8_t bytes[8] = {};
    hn::StoreMaskBits(kInts, hn::Gt(room, hn::Zero(kInts)), bytes);
    bits |= (uint64_t{bytes[0]} | uint64_t{bytes[1]} << 8) << first;
  }
  return bits;  // any bits past `groups` come after the kept ones
}

// Lists the best `kept` groups in rising order.
MOER_INLINE void choose_groups(const Tile& tile, const int32_t* group_keys, int32_t* chosen) {
  const int groups = tile.batch.routing.num_expert_group;
  const int kept = tile.batch.routing.topk_group;
  if (groups <= kMaxCountedGroups) {
    uint64_t bits = count_ranks(group_keys, groups, kept);
    for (int i = 0; i < kept; ++i, bits &= bits - 1) chosen[i] = std::countr_zero(bits);
    return;
  }
  auto* ids = tile.at<int32_t>(tile.plan.group_order);
  std::iota(ids, ids + groups, 0);
  const auto beats = [group_keys](int a, int b) {
    return group_keys[a] != group_keys[b] ? group_keys[a] > group_keys[b] : a < b;
  };
  std::nth_element(ids, ids + kept, ids + groups, beats);
  for (int group = 0; group < groups; ++group) {
    if (beats(group, ids[kept])) *chosen++ = group;
  }
}

// For each kept group, what to add to a candidate's position to get its id.
MOER_INLINE int32_t* group_shifts(const Tile& tile, int lane) {
  return tile.at<int32_t>(tile.plan.group_shifts) + lane * tile.batch.routing.topk_group;
}

// Packs the kept groups' keys together as the row's candidates.
inline HWY_NOINLINE void keep_groups(const Tile& tile, int lane, const int32_t* keys) {
  const moer_routing& routing = tile.batch.routing;
  const int size = tile.plan.group_size;
  auto* group_keys = tile.at<int32_t>(tile.plan.group_keys);
  if (routing.group_score == MOER_GROUP_SCORE_TOP2_SUM && size > 1) {
    score_groups<2>(keys, routing.num_expert_group, size, group_keys);
  } else {
    score_groups<1>(keys, routing.num_expert_group, size, group_keys);
  }
  int32_t* chosen = group_shifts(tile, lane);
  choose_groups(tile, group_keys, chosen);

  int32_t* to = tile.keys(lane);
  const int kept = routing.topk_group;
  for (int i = 0; i < kept; ++i, to += size) {
    const int32_t* from = keys + chosen[i] * size;
    for (int offset = 0; offset < size; offset += kLanes) {
      hn::StoreU(hn::LoadU(kInts, from + offset), kInts, to + offset);
    }
    chosen[i] = (chosen[i] - i) * size;
  }
  hn::StoreU(hn::Set(kInts, kNoKey), kInts, to);
}

// Turns the candidate positions in a row's `slots` into ids.
MOER_INLINE void positions_to_ids(const Tile& tile, int lane, int32_t* slots) {
  // Divides exactly, as position * group_size < 2^24.
  const uint64_t inverse = (1U << 24) / static_cast<uint32_t>(tile.plan.group_size) + 1;
  const int32_t* shifts = group_shifts(tile, lane);
  const int top_k = tile.batch.routing.top_k;
  for (int slot = 0; slot < top_k; ++slot) slots[slot] += shifts[slots[slot] * inverse >> 24];
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
