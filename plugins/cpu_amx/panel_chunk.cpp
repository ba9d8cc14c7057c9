#include "cpu_amx/panel_chunk.hpp"

#include "cpu_amx/tiles.hpp"

namespace moe_router::cpu_amx {
namespace {

using gemm::kChunk;
using gemm::kMaxPanelWidth;

// Adds one or two whole tiles of rows, from `row` on, to `c`.
void add_rows(const TileRegisters& registers, const gemm::PanelChunk& chunk, int64_t row,
              bool two_tiles, float* c, int64_t c_stride) {
  constexpr int64_t kWord = sizeof(float);
  const uint16_t* a = chunk.a + row * kChunk;
  TilePrefetch none;
  for (int64_t n = 0; n < chunk.outputs; n += 2 * kTileSide) {
    const std::byte* panel = chunk.panel + n * kWord;
    multiply_tiles(registers,
                   {.two_left = two_tiles,
                    .two_right = n + kTileSide < chunk.outputs,
                    .left = {a, a + kTileSide * kChunk},
                    .left_stride = kChunk,
                    .right = {panel, panel + kTileSide * kWord},
                    .columns = chunk.depth,
                    .sums = {c + n, c + n + kTileSide},
                    .adds = true,
                    .right_line_bytes = kMaxPanelWidth * kWord,
                    .sums_line_bytes = c_stride * kWord},
                   none);
  }
}

}  // namespace

void multiply_panel_chunk(const gemm::PanelChunk& chunk) {
  const TileRegisters registers;
  const int64_t whole = chunk.m / kTileSide * kTileSide;
  for (int64_t row = 0; row < whole; row += 2 * kTileSide) {
    add_rows(registers, chunk, row, row + kTileSide < whole, chunk.c + row * chunk.c_stride,
             chunk.c_stride);
  }
  if (whole == chunk.m) return;
  // A tile stores 16 rows, and those past the last are another job's.
  alignas(gemm::kCacheLine) float sums[kTileSide][kMaxPanelWidth] = {};
  add_rows(registers, chunk, whole, false, sums[0], kMaxPanelWidth);
  for (int64_t row = whole; row < chunk.m; ++row) {
    float* c = chunk.c + row * chunk.c_stride;
    for (int64_t n = 0; n < chunk.outputs; ++n) c[n] += sums[row - whole][n];
  }
}

}  // namespace moe_router::cpu_amx
