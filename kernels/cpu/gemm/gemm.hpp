// GEMM on a CPU, compiled once per instruction set: C[M][N] = A[M][K] · B[N][K]ᵀ, in f32. A holds
// tokens in its rows. B is a weight of N outputs by K inputs.
//
// Every element of C is summed in one order. K goes in chunks of kChunk; a chunk is one chain of
// multiply-adds from zero, and the chunks' sums are added first to last. A chain stays in one
// vector lane, so the order depends on neither M, the tile's shape nor the vector's width.
#pragma once

#include "cpu/gemm/packed_weight.hpp"
#include "cpu/gemm/weight.hpp"
#include "cpu/isa.hpp"

namespace moe_router::gemm {

// The square root of the largest K, which makes the worst rounding error least.
constexpr int kChunk = 256;

// A part of a GEMM: some rows of A, times the outputs of some whole panels.
struct Block {
  kit::View a;  // from the block's first row
  int64_t m, k;
  int64_t first_n, end_n;
  float* c;          // the first row's output 0
  int64_t c_stride;  // N, padded to whole vectors
  std::byte* scratch;

  void clear_c() const {
    const int64_t end = std::min(round_up(end_n, kMaxPanelWidth), c_stride);
    for (int64_t row = 0; row < m; ++row) {
      std::fill_n(c + row * c_stride + first_n, end - first_n, 0.0F);
    }
  }
};

// Where M is small, this many elements of A are widened at a time.
constexpr int64_t kMaxStagedFloats = 32768;

// The scratch memory that serves any block of up to `m` rows: A widened, and for a weight in place
// a chunk of one transposed panel.
constexpr int64_t scratch_size(int64_t m, int64_t k, bool in_place) {
  const int64_t whole_row = round_up(k, kChunk);
  const int64_t floats =
      in_place ? std::max((m + (m > 1 ? kMaxPanelWidth : 0)) * kChunk,
                          std::min(kMaxStagedFloats, (m > 2 ? round_up(m, 4) : m) * whole_row))
               : std::max(m * kChunk, whole_row);
  return floats * int64_t{sizeof(float)};
}

struct Kernel {
  int lanes;
  int tile_rows;  // it is quickest on a multiple of these
  bool fuses;     // whether a multiply-add rounds once
  void (*multiply_packed)(const Panels& weight, const Block& block);
  void (*multiply_in_place)(const Weight& weight, const Block& block);
  // Transposes `depth` inputs from `k` on, of the `width` outputs from `n` on, into a panel. The
  // weight is bf16, `width` a multiple of `lanes`, and `depth` one of kDepthMultiple.
  void (*pack_bf16)(const Weight& weight, int64_t n, int64_t width, int64_t k, int64_t depth,
                    std::byte* panel);
};

// The quickest kernel for `n` outputs. If `exact`, it fuses.
const Kernel& choose_kernel(int64_t n, simd::Isa isa, bool exact);

}  // namespace moe_router::gemm
