// Groups: keeps the keys of each row's best groups.
#pragma once

#include "cpu/select/group_choice.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// `shifts` holds, for each kept group, what to add to a candidate's position to get its id.
MOER_INLINE int32_t id_at(int32_t position, const int32_t* shifts, uint64_t group_size_inverse) {
  return position + shifts[position * group_size_inverse >> kInverseBits];
}

// Packs the chosen groups' keys together, kStep at a time, and turns `chosen` into their shifts.
template <int kStep>
MOER_INLINE void pack_groups(const int32_t* keys, int size, int kept, int32_t* chosen,
                             int32_t* to) {
  const hn::CappedTag<int32_t, kStep> step;
  for (int i = 0; i < kept; ++i, to += size) {
    const int32_t* from = keys + chosen[i] * size;
    chosen[i] = (chosen[i] - i) * size;
    int offset = 0;
    do {
      hn::StoreU(hn::LoadU(step, from + offset), step, to + offset);
    } while ((offset += kStep) < size);
  }
  hn::StoreU(hn::Set(kInts, kNoKey), kInts, to);
}

// From all experts' keys to the candidates. Returns the rows whose groups `margin` leaves open.
// A loop per stage lets the CPU overlap the rows.
inline HWY_NOINLINE RowBits keep_groups(const Tile& tile, const GroupMargin* margin) {
  const moer_routing& routing = tile.batch.routing;
  const int kept = routing.topk_group;
  const int size = tile.plan.group_size;
  const int count = tile.count;
  routing.group_score == MOER_GROUP_SCORE_TOP2_SUM ? score_groups<2>(tile) : score_groups<1>(tile);
  const RowBits open = choose_groups(tile, margin);
  constexpr int kShortStep = std::min(4, kLanes);
  for (int row = 0; row < count; ++row) {
    int32_t* chosen = kept_groups(tile, row);
    size <= kShortStep
        ? pack_groups<kShortStep>(tile.all_keys(row), size, kept, chosen, tile.keys(row))
        : pack_groups<kLanes>(tile.all_keys(row), size, kept, chosen, tile.keys(row));
  }
  return open;
}

// Turns the candidate positions in each row's slots, which are `list_size` apart, into ids.
MOER_INLINE void positions_to_ids(const Tile& tile, int list_size, int32_t* slots) {
  const uint64_t inverse = tile.plan.group_size_inverse;
  const int top_k = tile.batch.routing.top_k;
  for (int row = 0, count = tile.count; row < count; ++row, slots += list_size) {
    const int32_t* shifts = kept_groups(tile, row);
    for (int slot = 0; slot < top_k; ++slot) slots[slot] = id_at(slots[slot], shifts, inverse);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
