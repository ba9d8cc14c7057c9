// Valid calls of plan, permute and combine on seeded ids, for a test to run or to spoil.
#pragma once

#include "host/fixture.hpp"

namespace moe_router::test {

class Stage {
 public:
  Stage(const Router& router, int64_t tokens, int64_t block_size);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  void run() const;
  // Every element of every tensor.
  [[nodiscard]] const std::deque<std::vector<int32_t>>& memory() const { return memory_; }

  moer_tensor ids, counts, offsets, sorted_slots, slot_rows, block_experts, num_padded;
  moer_tensor hidden_states, rows, weights, output;
  moer_plan_args plan = sized<moer_plan_args>();
  moer_permute_args permute = sized<moer_permute_args>();
  moer_combine_args combine = sized<moer_combine_args>();

 private:
  moer_tensor add(moer_dtype dtype, int64_t height, int64_t width = -1);

  const Router& router_;
  moer_plan_size_args sizes_;
  DeviceBuffer workspace_;
  std::deque<std::vector<int32_t>> memory_;
};

}  // namespace moe_router::test
