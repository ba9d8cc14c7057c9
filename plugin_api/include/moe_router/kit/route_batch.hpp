// A routing call as one flat value that a kernel can take, and the steps that work on single slots.
#pragma once

#include "moe_router/kit/exact.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::kit {

// Rows are counted from the start of the call in every tensor.
struct Batch {
  moer_routing routing;
  int64_t tokens;
  int64_t vocabulary;    // rows of token_to_experts
  int64_t max_replicas;  // columns of logical_to_physical
  View logits, correction_bias, expert_scale, forced_ids, token_ids, token_to_experts;
  View logical_to_physical, replica_count, num_valid_tokens, padding_mask;
  View weights, ids, logical_ids, packed, expert_load;
  View bias_index{}, forced_mask{}, expert_map{}, dropped_weight{}, replica_offset{};
  int64_t bias_rows = 1;  // of correction_bias, with bias_index
  View image_bias{}, image_range{};

  [[nodiscard]] MOER_INLINE bool is_padding(int64_t row) const {
    if (num_valid_tokens) return row >= num_valid_tokens.integer(0);
    return padding_mask && *padding_mask.row<uint8_t>(row) != 0;
  }

  // Whether the caller's ids stand in for the selection.
  [[nodiscard]] MOER_INLINE bool ids_are_given() const { return forced_ids || token_ids; }

  // Whether they do for every token.
  [[nodiscard]] MOER_INLINE bool all_forced() const {
    return ids_are_given() && !forced_mask && !image_range;
  }

  // The same for one token, which picks by score if it is an image's or forced_mask says so.
  [[nodiscard]] MOER_INLINE bool is_forced(int64_t row) const {
    return ids_are_given() && (!forced_mask || *forced_mask.row<uint8_t>(row) != 0) &&
           !(image_range && bias_row(row) == kImageBias);
  }

  static constexpr int64_t kImageBias = -1;

  // Which row of correction_bias a token takes, or kImageBias.
  [[nodiscard]] MOER_INLINE int64_t bias_row(int64_t row) const {
    if (!bias_index) return 0;
    const int64_t index = bias_index.integer(row);
    if (image_range && index >= image_range.integer(0) && index < image_range.integer(1)) {
      return kImageBias;
    }
    return index >= 0 && index < bias_rows ? index : 0;
  }

  // The bias that bias_row names, as a vector.
  [[nodiscard]] MOER_INLINE View bias_at(int64_t index) const {
    if (!bias_index) return correction_bias;
    return index == kImageBias ? image_bias : correction_bias.vector_at(index);
  }

  [[nodiscard]] MOER_INLINE View bias_of(int64_t row) const { return bias_at(bias_row(row)); }

  [[nodiscard]] MOER_INLINE int32_t given_id(int64_t row, int slot) const {
    int64_t id = kNoExpert;
    if (forced_ids) {
      id = forced_ids.integer(row, slot);
    } else if (const int64_t token = token_ids.integer(row); token >= 0 && token < vocabulary) {
      id = token_to_experts.integer(token, slot);
    }
    return id >= 0 && id < routing.num_experts ? static_cast<int32_t>(id) : kNoExpert;
  }

  [[nodiscard]] MOER_INLINE float scale(int32_t logical, float weight) const {
    if (!expert_scale || logical == kNoExpert) return weight;
    return Exact::scaled(weight, expert_scale.number(logical));
  }

  // The number whose remainder chooses among an expert's replicas.
  [[nodiscard]] MOER_INLINE uint64_t replica_turn(int64_t row) const {
    constexpr uint32_t kGoldenRatio = 2654435769U;  // 2^32 / phi, as in vLLM
    if (replica_offset) {
      row = static_cast<uint32_t>(row) + static_cast<uint32_t>(replica_offset.integer(0));
    }
    if (routing.replica_choice == MOER_REPLICA_ROW_MODULO) return static_cast<uint64_t>(row);
    const uint32_t hash = static_cast<uint32_t>(row) * kGoldenRatio;
    return hash;
  }

  [[nodiscard]] MOER_INLINE int32_t place(int64_t row, int32_t logical) const {
    if (logical == kNoExpert || !replica_count) return logical;
    const int64_t count = replica_count.integer(logical);
    if (count < 1 || count > max_replicas) return kNoExpert;
    const uint64_t turn = replica_turn(row);
    const auto replicas = static_cast<uint64_t>(count);
    // A 32-bit remainder is several times quicker.
    const uint64_t replica = ((turn | replicas) >> 32) == 0
                                 ? static_cast<uint32_t>(turn) % static_cast<uint32_t>(replicas)
                                 : turn % replicas;
    const int64_t id = logical_to_physical.integer(logical, static_cast<int64_t>(replica));
    return id >= 0 && id < routing.num_physical_experts ? static_cast<int32_t>(id) : kNoExpert;
  }

  // A slot's id after expert_map, or kNoExpert.
  [[nodiscard]] MOER_INLINE int32_t mapped(int32_t physical) const {
    if (!expert_map || physical == kNoExpert) return physical;
    const int64_t id = expert_map.integer(physical);
    const int64_t most = packed ? MOER_MAX_PACKED_IDS - 1 : INT32_MAX;
    return id >= 0 && id <= most ? static_cast<int32_t>(id) : kNoExpert;
  }

  // Writes one column of weights, ids and packed.
  MOER_INLINE void store(int64_t row, int column, int32_t physical, float weight) const {
    const int32_t id = physical == kNoExpert ? routing.padding_id : physical;
    if (physical == kNoExpert) weight = 0.0F;
    weights.row<float>(row)[column] = weight;
    if (ids.dtype == MOER_I32) {
      ids.row<int32_t>(row)[column] = id;
    } else {
      ids.row<int64_t>(row)[column] = id;
    }
    if (packed)
      packed.row<uint32_t>(row)[column] = static_cast<uint32_t>(id) << 16 | to_bf16(weight);
  }

  // Maps and stores a slot. Returns its term of dropped_weight.
  MOER_INLINE float store_mapped(int64_t row, int column, int32_t physical, float weight) const {
    const int32_t id = mapped(physical);
    store(row, column, id, weight);
    return id == kNoExpert && physical != kNoExpert ? weight : 0.0F;
  }

  // Scales, places and stores a routed slot. Returns the physical id to count, or kNoExpert.
  [[nodiscard]] MOER_INLINE int32_t store_routed(int64_t row, int slot, int32_t logical,
                                                 float weight) const {
    if (logical_ids) logical_ids.row<int32_t>(row)[slot] = logical;
    const int32_t physical = place(row, logical);
    store_mapped(row, slot, physical, scale(logical, weight));
    return physical;
  }

  // The weight of `shared_weight_func: sigmoid`, from the shared column's capped logit.
  [[nodiscard]] MOER_INLINE float gated_shared_weight(float z) const {
    return Exact::sigmoid(z) * routing.shared_expert_weight + 0.0F;
  }

  // With `shared_weight_func: constant`. Adding 0 turns -0 into +0.
  MOER_INLINE void store_shared(int64_t row, int shared, bool padding) const {
    store_mapped(row, routing.top_k + shared,
                 padding ? kNoExpert : routing.num_physical_experts + shared,
                 routing.shared_expert_weight + 0.0F);
  }
};

}  // namespace moe_router::kit
