// Our matrix product, compiled once per instruction set.
#pragma once

#include "cpu/gate/packed_weight.hpp"
#include "moe_router/kit/batch.hpp"

namespace moe_router::cpu_gate {

// A part of the product: some rows of hidden states, times some panels.
struct Block {
  kit::View hidden;  // from the block's first row
  int64_t rows;
  int64_t first_panel, end_panel;
  float* logits;  // the first row's expert 0; rows are padded_experts apart
};

struct Kernel {
  int lanes;
  int tile_rows;  // it is quickest on a multiple of these
  void (*multiply)(const Panels& weight, const Block& block);
};

}  // namespace moe_router::cpu_gate
