// What is left of the gate after its GEMM: adding up the parts, and then the bias.
#pragma once

#include "gpu/elements.hpp"

namespace moe_router::simt {

struct GateSums {
  kit::View first_part;  // f32, a row per token
  int32_t part_stride;
  int32_t parts;  // 0 where there is nothing to finish
  int32_t columns;
  kit::View bias;

  // The chains of a hidden size of 8192.
  static constexpr int kInFlight = 32;

  // Adds the parts in order, with many loads in flight. A sum from +0 is never -0, so adding 0
  // leaves it be.
  [[nodiscard]] MOER_DEVICE float logit(int64_t token, int column) const {
    const float* part = first_part.row<float>(token) + column;
    const uint32_t bias_bits = bias ? load_bits(bias, column) : 0U;
    if (parts == 1) return *part + widen(bias.dtype, bias_bits);
    float sum = 0.0F;
    MOER_NO_UNROLL
    for (int remaining = parts; remaining > 0; remaining -= kInFlight) {
      float terms[kInFlight];
      load_together(part, part_stride, remaining, terms);
      unrolled<kInFlight>([&](int i) { sum += terms[i]; });
      part += int64_t{kInFlight} * part_stride;
    }
    return sum + widen(bias.dtype, bias_bits);
  }
};

// For the gate alone; in `route` the selection kernel does this first. A block takes a token.
struct FinishLogits {
  struct Job {
    GateSums sums;
    kit::View logits;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    MOER_NO_UNROLL
    for (int column = thread_of(block); column < job.sums.columns; column += threads_of(block)) {
      job.logits.row<float>(block.index())[column] = job.sums.logit(block.index(), column);
    }
  }
};

}  // namespace moe_router::simt
