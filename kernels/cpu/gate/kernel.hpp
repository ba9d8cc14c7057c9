// The product of hidden states and a gate's weight, compiled once per instruction set.
//
// Every logit is summed in one order. Columns go in chunks of kChunk; a chunk is one chain of
// multiply-adds from zero, and the chunks' sums are added first to last. A chain stays in one
// vector lane, so the order depends on neither tile shape nor vector width.
#pragma once

#include "cpu/gate/packed_weight.hpp"
#include "cpu/isa.hpp"
#include "moe_router/kit/batch.hpp"

namespace moe_router::cpu_gate {

// The square root of the longest row, which makes the worst rounding error least.
constexpr int kChunk = 256;

// A part of the product: some rows of hidden states, times the experts of some whole panels.
struct Block {
  kit::View hidden;  // from the block's first row
  int64_t rows;
  int64_t hidden_size;
  int64_t first_expert, end_expert;
  float* logits;   // the first row's expert 0
  int64_t stride;  // of the logits: the experts, padded to whole vectors
  std::byte* scratch;

  void clear_logits() const {
    const int64_t end = std::min(round_up(end_expert, kMaxPanelWidth), stride);
    for (int64_t row = 0; row < rows; ++row) {
      std::fill_n(logits + row * stride + first_expert, end - first_expert, 0.0F);
    }
  }
};

// A few rows are multiplied by a weight in place this many widened hidden states at a time.
constexpr int64_t kMaxStagedFloats = 32768;

// The scratch memory that a kernel needs for a block of up to `rows` rows: widened hidden states,
// and for a weight in place a chunk of one transposed panel.
constexpr int64_t kernel_scratch_size(int64_t rows, int64_t hidden_size, bool in_place) {
  const int64_t whole_row = round_up(hidden_size, kChunk);
  const int64_t floats =
      in_place
          ? std::max((rows + (rows > 1 ? kMaxPanelWidth : 0)) * kChunk,
                     std::min(kMaxStagedFloats, (rows > 2 ? round_up(rows, 4) : rows) * whole_row))
          : std::max(rows * kChunk, whole_row);
  return floats * int64_t{sizeof(float)};
}

struct Kernel {
  int lanes;
  int tile_rows;  // it is quickest on a multiple of these
  bool fuses;     // whether a multiply-add rounds once
  void (*multiply_packed)(const Panels& weight, const Block& block);
  void (*multiply_in_place)(const kit::View& weight, const Block& block);
  // Transposes `columns` of the `width` experts from `expert` on into a panel of that width. The
  // weight is bf16, `width` a multiple of `lanes`, and `columns` one of kColumnMultiple.
  void (*pack_bf16)(const kit::View& weight, const Block& block, int64_t expert, int64_t width,
                    int64_t column, int64_t columns, std::byte* panel);
};

// The quickest kernel for this many experts. If `exact`, it fuses.
const Kernel& choose_kernel(int64_t experts, simd::Isa isa, bool exact);

}  // namespace moe_router::cpu_gate
