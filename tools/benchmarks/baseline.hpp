// The usual way to route on a CPU, which speeds are measured against: scores in vector code, then
// std::partial_sort. It scores, picks and weighs finite logits, and promises no order among ties.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "moe_router/types.h"

namespace moe_router::bench {

class Baseline {
 public:
  // `bias` holds E values, or none.
  Baseline(const moer_routing& routing, std::vector<float> bias);

  // Routes contiguous rows of bf16 or f32 logits into `rows` x top_k outputs.
  void route(const void* logits, moer_dtype dtype, int64_t rows, int32_t* ids, float* weights);

 private:
  void score_row(const void* logits, moer_dtype dtype, int64_t row);
  void choose_groups();

  moer_routing routing_;
  std::vector<float> bias_;
  std::vector<float> scores_;
  std::vector<std::pair<float, int>> keys_;
  std::vector<std::pair<float, int>> groups_;
};

}  // namespace moe_router::bench
