// plan, permute and combine as flat values that a kernel can take, and their steps on single slots.
#pragma once

#include "moe_router/kit/view.hpp"

namespace moe_router::kit {

// Rows of a plan, whatever its ids: each run that can occur may need B - 1 rows of padding.
struct PlanRows {
  int64_t longest;  // the most that a plan fills, and so the shortest sorted_slots
  int64_t usual;    // M
};

constexpr PlanRows plan_rows(int64_t slots, int64_t num_experts, int64_t block_size,
                             moer_empty_slots empty_slots) {
  if (block_size == 1) return {slots, slots};  // spares decode two divisions
  const int64_t runs = num_experts + (empty_slots == MOER_EMPTY_SLOTS_FIRST ? 1 : 0);
  const int64_t bound = slots + (slots < runs ? slots : runs) * (block_size - 1);
  const int64_t longest = bound / block_size * block_size;
  return {longest, longest == bound ? longest : longest + block_size};
}

struct PlanBatch {
  int64_t tokens;
  int64_t width;  // W
  int32_t slots;  // N, which also marks padding in sorted_slots
  int32_t num_experts;
  int32_t block_size;
  bool empty_first;
  int64_t map_size;    // -1 without a map
  int64_t num_rows;    // the length of sorted_slots; 0 without it
  int64_t num_blocks;  // the length of block_experts; 0 without it
  View ids, expert_map, counts, offsets, sorted_slots, slot_rows, block_experts, num_padded;
  View num_empty_blocks{};

  // The expert of a slot that holds `id`, or kNoExpert.
  [[nodiscard]] MOER_INLINE int32_t expert_for(int64_t id) const {
    return local_expert(id, expert_map, map_size, num_experts);
  }
};

struct PermuteBatch {
  int64_t num_rows;
  int64_t columns;  // H
  int64_t width;    // W
  int32_t slots;    // N
  View hidden_states, sorted_slots, num_padded, rows;

  // How many rows must be written.
  [[nodiscard]] MOER_INLINE int64_t live_rows() const {
    const int64_t padded = num_padded ? *num_padded.row<int32_t>(0) : num_rows;
    return padded < 0 ? 0 : padded < num_rows ? padded : num_rows;
  }

  // The token that a row copies, or -1 for a row of zeros.
  [[nodiscard]] MOER_INLINE int32_t token_of(int64_t row) const {
    const int32_t slot = *sorted_slots.row<int32_t>(row);
    return slot >= 0 && slot < slots ? slot / static_cast<int32_t>(width) : -1;
  }
};

struct CombineBatch {
  int64_t tokens;
  int64_t width;    // W
  int64_t columns;  // H
  int64_t num_rows;
  int64_t num_experts;
  View expert_outputs, weights, slot_rows, offsets, output;

  // The rows that experts wrote. A slot whose row lies outside is empty.
  struct Live {
    int64_t first, end;
    [[nodiscard]] MOER_INLINE bool holds(int64_t row) const { return row >= first && row < end; }
  };
  [[nodiscard]] MOER_INLINE Live live_rows() const {
    const int64_t first = *offsets.row<int32_t>(0);
    const int64_t end = *offsets.row<int32_t>(num_experts);
    return {first < 0 ? 0 : first, end < num_rows ? end : num_rows};
  }

  MOER_INLINE void store(int64_t token, int64_t column, float sum) const {
    const bool is_nan = (bits_of(sum) & 0x7FFFFFFFU) > 0x7F800000U;
    output.set_number(token, column, is_nan ? float_of(kNanBits) : sum);
  }
};

}  // namespace moe_router::kit
