// The loops around the tiles, for a packed weight and for one that is read in place.
#include "cpu/gate/kernel.hpp"

#include "cpu/gate/few_rows.hpp"
#include "cpu/gate/stage.hpp"
#include "cpu/gate/tile.hpp"
#include "cpu/gate/transpose.hpp"
#include "cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {
namespace {

int64_t vectors_in_panel(const Block& block, int64_t first_expert, int64_t width) {
  return divide_up(std::min(width, block.end_expert - first_expert), kLanes);
}

// The two sources below give multiply_block one chunk of one panel at a time.

template <class Element>
struct PackedPanels {
  using Read = Element;

  [[nodiscard]] const Read* chunk(int64_t expert, int64_t column, int64_t /*columns*/ = 0) const {
    const std::byte* panel = weight.data + expert / kMaxPanelWidth * weight.bytes_each;
    return reinterpret_cast<const Read*>(panel) + column * width;
  }
  [[nodiscard]] Prefetcher prefetcher(int64_t expert, int64_t column, int64_t work) const {
    return {chunk(expert, column), kChunk * sizeof(Element), kChunk * sizeof(Element), work};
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

  [[nodiscard]] const Read* chunk(int64_t expert, int64_t column, int64_t columns) const {
    std::byte* panel = block.scratch + block.rows * kChunk * sizeof(float);
    transpose_panel<Element>(weight, block, expert, vectors_in_panel(block, expert, width), column,
                             columns, panel, width);
    return reinterpret_cast<const Read*>(panel);
  }
  [[nodiscard]] Prefetcher prefetcher(int64_t expert, int64_t column, int64_t work) const {
    return {weight.row<const Element>(expert) + column, kChunk * sizeof(Element),
            weight.stride * int64_t{sizeof(Element)}, work};
  }

  const kit::View& weight;
  const Block& block;
  int64_t width = std::min(kWidth, block.stride);
};

// Each chunk of the hidden states serves every panel, and each chunk of a panel every row.
// Meanwhile the next of each is prefetched.
template <class Source>
void multiply_block(const Source& panels, const Block& block) {
  auto* staged = reinterpret_cast<float*>(block.scratch);
  const int64_t hidden_bytes = kit::size_of(block.hidden.dtype);
  const int64_t experts = round_up(block.end_expert - block.first_expert, kLanes);
  for (int64_t column = 0; column < block.hidden_size; column += kChunk) {
    const int64_t next_column = std::min(column + kChunk, block.hidden_size);
    const int64_t columns = stage(block.hidden, block.rows, column, next_column - column, staged);
    Upcoming upcoming;
    if (next_column < block.hidden_size) {
      upcoming.hidden = {static_cast<std::byte*>(block.hidden.data) + next_column * hidden_bytes,
                         kChunk * hidden_bytes, block.hidden.stride * hidden_bytes,
                         experts * columns};
    }
    for (int64_t expert = block.first_expert; expert < block.end_expert; expert += panels.width) {
      const int64_t work = block.rows * columns;
      upcoming.weight = expert + panels.width < block.end_expert
                            ? panels.prefetcher(expert + panels.width, column, work)
                            : panels.prefetcher(block.first_expert, next_column, work);
      Operands<typename Source::Read> in{staged,
                                         columns,
                                         panels.chunk(expert, column, columns),
                                         panels.width,
                                         block.logits + expert,
                                         block.stride,
                                         &upcoming};
      multiply_rows(in, vectors_in_panel(block, expert, panels.width), block.rows);
    }
  }
}

// Reads each panel from end to end.
template <class Element>
void multiply_packed_row(const PackedPanels<Element>& panels, const Block& block, int64_t row) {
  auto* staged = reinterpret_cast<float*>(block.scratch);
  const int64_t columns = stage(simd::from_row(block.hidden, row), 1, 0, block.hidden_size, staged);
  float* logits = block.logits + row * block.stride;
  for (int64_t expert = block.first_expert; expert < block.end_expert; expert += kMaxPanelWidth) {
    const Operands<Element> in{
        staged, columns, panels.chunk(expert, 0), panels.width, logits + expert, 0, nullptr};
    multiply_row(in, vectors_in_panel(block, expert, panels.width));
  }
}

void multiply_packed(const Panels& weight, const Block& block) {
  block.clear_logits();
  with_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    const PackedPanels<Element> panels{weight};
    // A tile of so few logits has too few chains to hide their latency.
    const bool too_small = block.rows * weight.width < kChains / 2 * kLanes;
    if (block.rows > 1 && !too_small) return multiply_block(panels, block);
    for (int64_t row = 0; row < block.rows; ++row) multiply_packed_row(panels, block, row);
  });
}

void multiply_in_place(const kit::View& weight, const Block& block) {
  block.clear_logits();
  with_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    if (block.rows <= kMaxFewRows<Element>) return multiply_few_rows<Element>(weight, block);
    multiply_block(TransposedPanels<Element>{weight, block}, block);
  });
}

void pack_bf16(const kit::View& weight, const Block& block, int64_t expert, int64_t width,
               int64_t column, int64_t columns, std::byte* panel) {
  transpose_panel<Bf16>(weight, block, expert, width / kLanes, column, columns, panel, width);
}

}  // namespace

extern const Kernel kKernel{.lanes = kLanes,
                            .tile_rows = kTileRows,
                            .fuses = kTarget != HWY_SCALAR && kTarget != HWY_SSE4,
                            .multiply_packed = multiply_packed,
                            .multiply_in_place = multiply_in_place,
                            .pack_bf16 = pack_bf16};

}  // namespace moe_router::cpu_gate::MOER_ISA
HWY_AFTER_NAMESPACE();
