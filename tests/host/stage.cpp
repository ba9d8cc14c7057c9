#include "host/stage.hpp"

#include <random>

namespace moe_router::test {

Stage::Stage(const Router& router, int64_t tokens, int64_t block_size)
    : router_(router),
      sizes_(router.plan_sizes(tokens * kTopK, block_size)),
      workspace_(router, sizes_.workspace_size) {
  plan.ids = &(ids = add(MOER_I32, tokens, kTopK));
  std::minstd_rand random(tokens + 1);
  for (int32_t& id : memory_.back()) id = static_cast<int32_t>(random() % kExperts);
  plan.block_size = block_size;
  plan.counts = &(counts = add(MOER_I32, kExperts));
  plan.offsets = combine.offsets = &(offsets = add(MOER_I32, kExperts + 1));
  plan.sorted_slots = permute.sorted_slots = &(sorted_slots = add(MOER_I32, sizes_.num_rows));
  plan.slot_rows = combine.slot_rows = &(slot_rows = add(MOER_I32, tokens, kTopK));
  plan.block_experts = &(block_experts = add(MOER_I32, sizes_.num_rows / block_size));
  plan.num_padded = permute.num_padded = &(num_padded = add(MOER_I32, 1));
  plan.workspace = workspace_.data();
  plan.workspace_size = workspace_.size();

  permute.slots_per_token = kTopK;
  permute.hidden_states = &(hidden_states = add(MOER_F32, tokens, kHidden));
  permute.rows = combine.expert_outputs = &(rows = add(MOER_F32, sizes_.num_rows, kHidden));
  combine.weights = &(weights = add(MOER_F32, tokens, kTopK));
  combine.output = &(output = add(MOER_F32, tokens, kHidden));
}

// Each tensor starts with a value of its own, which as a float is near 1.
moer_tensor Stage::add(moer_dtype dtype, int64_t height, int64_t width) {
  const auto value = static_cast<int32_t>(0x3F800000 + memory_.size());
  const void* data = memory_.emplace_back(height * std::abs(width), value).data();
  return width < 0 ? vector(data, dtype, height) : matrix(data, dtype, height, width);
}

void Stage::run() const {
  router_.plan(plan);
  router_.permute(permute);
  router_.combine(combine);
}

}  // namespace moe_router::test
