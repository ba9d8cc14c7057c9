// Groups: keeps the keys of each row's best groups.
#pragma once

#include <bit>
#include <numeric>

#include "cpu/select/network.hpp"
#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Scores each group by the sum of its best K keys. Reads up to a vector past the last group.
template <int K>
MOER_INLINE void score_groups(const int32_t* keys, int groups, int size, int32_t* group_keys) {
  const Ints none = hn::Set(kInts, kNoKey);
  const ptrdiff_t last = (size - 1) / kLanes * kLanes;
  const auto in_last = hn::FirstN(kInts, size - last);
  // Several groups are interleaved to hide latency. Those past the last repeat it.
  constexpr int kInterleaved = std::min(kLanes, 4);
  for (int first = 0; first < groups; first += kLanes) {
    const int count = std::min(kLanes, groups - first);
    Lists<K> best[kLanes];
    for (int done = 0; done < count; done += kInterleaved) {
      const int32_t* starts[kInterleaved];
      Ints top[kInterleaved];
      Ints second[kInterleaved];
      HWY_UNROLL(4)
      for (int i = 0; i < kInterleaved; ++i) {
        starts[i] = keys + std::min(first + done + i, groups - 1) * size;
        top[i] = hn::IfThenElse(in_last, hn::LoadU(kInts, starts[i] + last), none);
        second[i] = none;
      }
      for (ptrdiff_t offset = 0; offset < last; offset += kLanes) {
        HWY_UNROLL(4)
        for (int i = 0; i < kInterleaved; ++i) {
          Ints next = hn::LoadU(kInts, starts[i] + offset);
          order(top[i], next);
          second[i] = hn::Max(second[i], next);
        }
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kInterleaved; ++i) {
        best[done + i].at[K - 1] = second[i];
        best[done + i].at[0] = top[i];
      }
    }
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
    Ints capacity = hn::Set(kInts, kept);
    for (int other = 0; other < groups; ++other) {
      // Tie-break: against a group with a lower id, this key counts as one less.
      const Ints threshold = hn::Add(own, hn::VecFromMask(kInts, hn::Lt(other_id, own_id)));
      capacity = hn::Add(
          capacity, hn::VecFromMask(kInts, hn::Gt(hn::Set(kInts, group_keys[other]), threshold)));
      other_id = hn::Add(other_id, hn::Set(kInts, 1));
    }
    uint8_t bytes[8] = {};
    hn::StoreMaskBits(kInts, hn::Gt(capacity, hn::Zero(kInts)), bytes);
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
MOER_INLINE int32_t* group_shifts(const Tile& tile, int row) {
  return tile.at<int32_t>(tile.plan.group_shifts) + row * tile.batch.routing.topk_group;
}

// Packs the chosen groups' keys together, and turns `chosen` into their shifts.
MOER_INLINE void pack_groups(const int32_t* keys, int size, int kept, int32_t* chosen,
                             int32_t* to) {
  for (int i = 0; i < kept; ++i, to += size) {
    const int32_t* from = keys + chosen[i] * size;
    chosen[i] = (chosen[i] - i) * size;
    for (int offset = 0; offset < size; offset += kLanes) {
      hn::StoreU(hn::LoadU(kInts, from + offset), kInts, to + offset);
    }
  }
  hn::StoreU(hn::Set(kInts, kNoKey), kInts, to);
}

// From all experts' keys to the candidates. A loop per stage lets the CPU overlap the rows.
inline HWY_NOINLINE void keep_groups(const Tile& tile) {
  const moer_routing& routing = tile.batch.routing;
  const Plan& plan = tile.plan;
  const int groups = routing.num_expert_group;
  const int size = plan.group_size;
  const auto keys = [&](int row) {
    return tile.at<int32_t>(plan.all_keys) + row * plan.row_stride;
  };
  const auto group_keys = [&](int row) {
    return tile.at<int32_t>(plan.group_keys) + row * plan.group_stride;
  };
  for (int row = 0; row < tile.count; ++row) {
    if (routing.group_score == MOER_GROUP_SCORE_TOP2_SUM && size > 1) {
      score_groups<2>(keys(row), groups, size, group_keys(row));
    } else {
      score_groups<1>(keys(row), groups, size, group_keys(row));
    }
  }
  for (int row = 0; row < tile.count; ++row)
    choose_groups(tile, group_keys(row), group_shifts(tile, row));
  for (int row = 0; row < tile.count; ++row) {
    pack_groups(keys(row), size, routing.topk_group, group_shifts(tile, row), tile.keys(row));
  }
}

// Turns the candidate positions in a row's `slots` into ids.
MOER_INLINE void positions_to_ids(const Tile& tile, int row, int32_t* slots) {
  const uint64_t inverse = tile.plan.group_size_inverse;
  const int32_t* shifts = group_shifts(tile, row);
  const int top_k = tile.batch.routing.top_k;
  for (int slot = 0; slot < top_k; ++slot)
    slots[slot] += shifts[slots[slot] * inverse >> kInverseBits];
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
