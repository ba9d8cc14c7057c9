// AMX's product of two bf16 matrices along their columns. It loads the left one's tiles from where
// they lie, and needs only the right one packed:
//
//   sums                   left                    right
//   [16 left][16 right] += [16 rows][32 columns] x [16 pairs of columns][16 rows]
#pragma once

#include "cpu/gemm/prefetch.hpp"

namespace moe_router::cpu_amx {

constexpr int64_t kTileSide = 16;
constexpr int64_t kTileColumns = gemm::kDepthMultiple;

struct alignas(gemm::kCacheLine) Tile {
  uint32_t words[kTileSide][kTileSide];
};

// One or two tiles of each side's rows, over a run of columns. Two by two fill the eight registers.
struct TileProduct {
  bool two_left, two_right;
  const uint16_t* left[2];
  int64_t left_stride;
  const void* right[2];  // each has a line of words for each pair of columns, padded with zeros
  int64_t columns;
  void* sums[2];  // for each of `right`, a line for each row of `left`
  bool adds;      // to the sums, instead of starting from zero
  int64_t right_line_bytes = sizeof(Tile) / kTileSide, sums_line_bytes = right_line_bytes;
};

// What the next products will read. Work is counted in columns.
struct TilePrefetch {
  gemm::Prefetcher left, right;
};

// Holds this thread's tile registers. Linux must have granted AMX.
class TileRegisters {
 public:
  TileRegisters();
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters();
};

void multiply_tiles(const TileRegisters& held, const TileProduct& in, TilePrefetch& upcoming);

}  // namespace moe_router::cpu_amx
