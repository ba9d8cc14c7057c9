// GEMM on a CPU, compiled once per instruction set: C[M][N] = A[M][K] · B[N][K]ᵀ, in f32. A holds
// tokens in its rows. B is a weight of N outputs by K inputs.
//
// Every element of C is summed in one order. K is cut into runs of run_depth(weight).
// A run is one chain of multiply-adds from zero, and the runs' sums
// are multiplied by their scales and added first to last. A chain stays in one vector lane, so the
// order depends on neither M, the weight's layout, the tile's shape nor the vector's width.
#pragma once

#include "cpu/gemm/packed_weight.hpp"
#include "cpu/gemm/weight.hpp"
#include "cpu/isa.hpp"
#include "moe_router/kit/experts_tables.hpp"

namespace moe_router::gemm {

// The square root of a gate's largest K, which makes the worst rounding error least.
constexpr int kChunk = 256;

// A quantized weight's runs are short: each lies within one block of scales, and a cache line has
// several, whose chains hide each other's latency.
inline int run_depth(const Weight& weight) {
  if (!kit::holds(kit::kQuantized, weight.dtype)) return kChunk;
  return weight.scales.block_k % 32 == 0 || weight.scales.block_k >= weight.k ? 32 : 16;
}

// A part of a GEMM: some rows of A, times the outputs of some whole panels.
struct Block {
  kit::View a;  // from the block's first row
  int64_t m, k;
  int64_t first_n, end_n;
  float* c;          // the first row's output 0
  int64_t c_stride;  // at least N, padded to whole vectors
  std::byte* scratch;
  const int32_t* a_rows = nullptr;  // if given, the block's row i is row a_rows[i] of `a`

  void clear_c() const {
    const int64_t end = std::min(round_up(end_n, kMaxPanelWidth), c_stride);
    for (int64_t row = 0; row < m; ++row) {
      std::fill_n(c + row * c_stride + first_n, end - first_n, 0.0F);
    }
  }
};

// One chunk of one bf16 panel, for a matrix unit to multiply and add to C.
struct PanelChunk {
  const uint16_t* a;  // rows of kChunk, with room up to a multiple of kUnitRows
  int64_t m, depth;
  const std::byte* panel;  // kMaxPanelWidth wide
  int64_t outputs;         // a multiple of 16
  float* c;
  int64_t c_stride;
};
constexpr int64_t kUnitRows = 16;

// What may multiply a bf16 A by a bf16 or quantized weight, in the place of f32 multiply-adds.
// Both take subnormal numbers as zero.
struct Bf16Units {
  // AVX-512's vdpbf16ps. It keeps the order of summing.
  bool dot_products = false;
  // AMX, with a kernel for AVX-512. It gets weights that are scaled and rounded to bf16.
  void (*matrix_unit)(const PanelChunk& chunk) = nullptr;
};

// Where M is small, A is staged in whole rows, or this many elements at a time.
constexpr int64_t kMaxStagedFloats = 32768;

// A GEMM is quickest on up to this many outputs, whose part of C then stays in L2.
constexpr int64_t kBlockOutputs = 512;

// But with few rows, a transposed weight is quickest where each input has a page or so of outputs.
constexpr int64_t kMaxWideRows = 8;
constexpr int64_t kWideOutputs = 4096;

// A weight in place has at least this much scratch memory.
constexpr int64_t kLeastScratchFloats = (kUnitRows + kMaxPanelWidth) * kChunk;

// The scratch memory that serves any block of up to `m` rows: A staged, and for a weight in place a
// chunk of one panel.
constexpr int64_t scratch_size(int64_t m, int64_t k, bool in_place) {
  const int64_t whole_row = round_up(k, kChunk);
  const int64_t small_m = std::min(kMaxStagedFloats, (m > 1 ? round_up(m, 4) : m) * whole_row);
  const int64_t chunks =
      round_up(m, kUnitRows) * kChunk +
      std::max(kMaxPanelWidth * kChunk, std::min(m, kMaxWideRows) * kWideOutputs);
  return (in_place ? std::max(small_m, chunks) : std::max(m * kChunk, whole_row)) *
         int64_t{sizeof(float)};
}

struct Kernel {
  int lanes;
  int tile_rows;  // it is quickest on a multiple of these
  bool fuses;     // whether a multiply-add rounds once
  // These two are for weights of floats. They take dot products only where those change no bit.
  void (*multiply_packed)(const Panels& weight, const Block& block);
  void (*multiply_in_place)(const Weight& weight, const Block& block, bool dot_products);
  // For any weight of up to kWideOutputs, all of which are the block's. It is one of a
  // stream: the start of `next`, if there is one, is prefetched meanwhile.
  void (*multiply_streamed)(const Weight& weight, const Block& block, const Weight* next,
                            const Bf16Units& units);
  // Transposes `depth` inputs from `k` on, of the `width` outputs from `n` on, into a panel. The
  // weight is bf16, `width` a multiple of `lanes`, and `depth` one of kDepthMultiple.
  void (*pack_bf16)(const Weight& weight, int64_t n, int64_t width, int64_t k, int64_t depth,
                    std::byte* panel);
};

const Kernel& kernel_of(simd::Isa isa);

// The quickest kernel for a gate of `n` outputs. If `exact`, it fuses.
const Kernel& choose_kernel(int64_t n, simd::Isa isa, bool exact);

}  // namespace moe_router::gemm
