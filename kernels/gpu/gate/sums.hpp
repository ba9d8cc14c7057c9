// What is left of the gate after its matrix product: adding up the parts, and then the bias.
#pragma once

#include "gpu/block.hpp"
#include "moe_router/kit/view.hpp"

namespace moe_router::simt {

struct GateSums {
  kit::View first_part;  // f32, a row per token
  uint32_t part_stride;
  int32_t parts;  // 0 where there is nothing to finish
  int32_t columns;
  kit::View bias;

  // Calls store(column, logit) for the row's logits, which the block's threads share out.
  template <BlockLike Block, class Store>
  MOER_DEVICE void finish_row(const Block& block, int64_t row, Store store) const {
    MOER_NO_UNROLL
    for (int column = thread_of(block); column < columns; column += threads_of(block)) {
      const float* first = first_part.row<float>(row) + column;
      const float offset = bias ? bias.number(column) : 0.0F;
      store(column, (parts == 1 ? *first : sum_of_parts(first)) + offset);
    }
  }

 private:
  // In order, but with many loads in flight. A sum from +0 is never -0, so adding 0 leaves it be.
  [[nodiscard]] MOER_DEVICE float sum_of_parts(const float* part) const {
    constexpr int kInFlight = 16;
    float sum = 0.0F;
    MOER_NO_UNROLL
    for (int done = 0; done < parts; done += kInFlight) {
      float terms[kInFlight];
      unrolled<kInFlight>(
          [&](int i) { terms[i] = done + i < parts ? part[(done + i) * part_stride] : 0.0F; });
      unrolled<kInFlight>([&](int i) { sum += terms[i]; });
    }
    return sum;
  }
};

// For the gate alone; in `route` the selection kernel does this first. A block takes a row.
struct FinishLogits {
  struct Job {
    GateSums sums;
    kit::View logits;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    job.sums.finish_row(block, block.index(), [&](int column, float logit) {
      job.logits.row<float>(block.index())[column] = logit;
    });
  }
};

}  // namespace moe_router::simt
