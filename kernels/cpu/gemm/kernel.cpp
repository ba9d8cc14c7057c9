// The loops around the tiles, for a packed weight and for one that is read in place.
#include "cpu/gemm/gemm.hpp"

#include "cpu/gemm/small_m.hpp"
#include "cpu/gemm/stage.hpp"
#include "cpu/gemm/tile.hpp"
#include "cpu/gemm/transpose.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {
namespace {

int64_t vectors_in_panel(const Block& block, int64_t first_n, int64_t width) {
  return divide_up(std::min(width, block.end_n - first_n), kLanes);
}

// The two sources below give multiply_block one chunk of one panel at a time.

template <class Element>
struct PackedPanels {
  using Read = Element;

  [[nodiscard]] const Read* chunk(int64_t n, int64_t k, int64_t /*depth*/ = 0) const {
    const std::byte* panel = weight.data + n / kMaxPanelWidth * weight.bytes_each;
    return reinterpret_cast<const Read*>(panel) + k * width;
  }
  [[nodiscard]] Prefetcher prefetcher(int64_t n, int64_t k, int64_t work) const {
    return {chunk(n, k), kChunk * sizeof(Element), kChunk * sizeof(Element), work};
  }

  const Panels& weight;
  int64_t width = weight.width;
};

// Each chunk is transposed into scratch memory, where every row of the block finds it in cache.
template <class Element>
struct TransposedPanels {
  using Read = Transposed<Element>;

  // 16 KiB of it stay in L1. AVX-512's taller tiles load few enough weights to take them from L2.
  static constexpr int64_t kWidth = kLanes == 16 ? kMaxPanelWidth : 16384 / (kChunk * sizeof(Read));

  [[nodiscard]] const Read* chunk(int64_t n, int64_t k, int64_t depth) const {
    std::byte* panel = block.scratch + block.m * kChunk * sizeof(float);
    transpose_panel<Element>(weight, n, vectors_in_panel(block, n, width), k, depth, panel, width);
    return reinterpret_cast<const Read*>(panel);
  }
  [[nodiscard]] Prefetcher prefetcher(int64_t n, int64_t k, int64_t work) const {
    return {row_of<Element>(weight, n) + k, kChunk * sizeof(Element), weight.n_stride, work};
  }

  const Weight& weight;
  const Block& block;
  int64_t width = std::min(kWidth, block.c_stride);
};

// Each chunk of A serves every panel, and each chunk of a panel every row.
// Meanwhile the next of each is prefetched.
template <class Source>
void multiply_block(const Source& panels, const Block& block) {
  auto* staged = reinterpret_cast<float*>(block.scratch);
  const int64_t a_bytes = kit::size_of(block.a.dtype);
  const int64_t outputs = round_up(block.end_n - block.first_n, kLanes);
  for (int64_t k = 0; k < block.k; k += kChunk) {
    const int64_t next_k = std::min(k + kChunk, block.k);
    const int64_t depth = stage(block.a, block.m, k, next_k - k, staged);
    Upcoming upcoming;
    if (next_k < block.k) {
      upcoming.a = {static_cast<std::byte*>(block.a.data) + next_k * a_bytes, kChunk * a_bytes,
                    block.a.stride * a_bytes, outputs * depth};
    }
    for (int64_t n = block.first_n; n < block.end_n; n += panels.width) {
      const int64_t work = block.m * depth;
      upcoming.weight = n + panels.width < block.end_n
                            ? panels.prefetcher(n + panels.width, k, work)
                            : panels.prefetcher(block.first_n, next_k, work);
      Operands<typename Source::Read> in{staged,       depth,       panels.chunk(n, k, depth),
                                         panels.width, block.c + n, block.c_stride,
                                         &upcoming};
      multiply_rows(in, vectors_in_panel(block, n, panels.width), block.m);
    }
  }
}

// Reads each panel from end to end.
template <class Element>
void multiply_packed_row(const PackedPanels<Element>& panels, const Block& block, int64_t row) {
  auto* staged = reinterpret_cast<float*>(block.scratch);
  const int64_t depth = stage(simd::from_row(block.a, row), 1, 0, block.k, staged);
  float* c = block.c + row * block.c_stride;
  for (int64_t n = block.first_n; n < block.end_n; n += kMaxPanelWidth) {
    const Operands<Element> in{staged, depth, panels.chunk(n, 0), panels.width, c + n, 0, nullptr};
    multiply_row(in, vectors_in_panel(block, n, panels.width));
  }
}

void multiply_packed(const Panels& weight, const Block& block) {
  block.clear_c();
  with_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    const PackedPanels<Element> panels{weight};
    // A tile of so few sums has too few chains to hide their latency.
    const bool too_small = block.m * weight.width < kChains / 2 * kLanes;
    if (block.m > 1 && !too_small) return multiply_block(panels, block);
    for (int64_t row = 0; row < block.m; ++row) multiply_packed_row(panels, block, row);
  });
}

void multiply_in_place(const Weight& weight, const Block& block) {
  block.clear_c();
  with_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    if (block.m <= kMaxSmallM<Element>) return multiply_small_m<Element>(weight, block);
    multiply_block(TransposedPanels<Element>{weight, block}, block);
  });
}

void pack_bf16(const Weight& weight, int64_t n, int64_t width, int64_t k, int64_t depth,
               std::byte* panel) {
  transpose_panel<Bf16>(weight, n, width / kLanes, k, depth, panel, width);
}

}  // namespace

extern const Kernel kKernel{.lanes = kLanes,
                            .tile_rows = kTileRows,
                            .fuses = kTarget != HWY_SCALAR && kTarget != HWY_SSE4,
                            .multiply_packed = multiply_packed,
                            .multiply_in_place = multiply_in_place,
                            .pack_bf16 = pack_bf16};

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
