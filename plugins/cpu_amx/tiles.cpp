// Registers 0 to 3 hold the sums, 4 and 5 the left side, and 6 and 7 the right one. The
// intrinsics take them only as literals.
#include "cpu_amx/tiles.hpp"

#include <immintrin.h>

#include <cstring>

#define MOER_AMX __attribute__((target("amx-tile,amx-bf16")))

namespace moe_router::cpu_amx {
namespace {

constexpr int64_t kRowBytes = sizeof(Tile) / kTileSide;

// As LDTILECFG reads it: eight whole tiles.
constexpr struct alignas(gemm::kCacheLine) {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} kConfiguration;

// GCC's tile intrinsics don't tell the compiler what memory they read.
void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// The right side passes through once, and is hinted not to evict the left one from L1.
template <bool kTwoLeft, bool kTwoRight>
MOER_AMX MOER_INLINE void add_step(const TileProduct& in, int64_t step, const void* left,
                                   const void* second_left, int64_t stride_bytes) {
  const int64_t line = in.right_line_bytes, at = step * kTileSide * line;
  _tile_stream_loadd(6, static_cast<const std::byte*>(in.right[0]) + at, line);
  _tile_loadd(4, left, stride_bytes);
  _tile_dpbf16ps(0, 4, 6);
  if constexpr (kTwoLeft) {
    _tile_loadd(5, second_left, stride_bytes);
    _tile_dpbf16ps(1, 5, 6);
  }
  if constexpr (kTwoRight) {
    _tile_stream_loadd(7, static_cast<const std::byte*>(in.right[1]) + at, line);
    _tile_dpbf16ps(2, 4, 7);
    if constexpr (kTwoLeft) _tile_dpbf16ps(3, 5, 7);
  }
}

// The columns past the last whole tile, padded with zeros.
Tile copy_tail(const uint16_t* left, const TileProduct& in) {
  Tile tail{};
  const int64_t count = in.columns % kTileColumns;
  for (int64_t row = 0; row < kTileSide; ++row) {
    std::memcpy(tail.words[row], left + row * in.left_stride + in.columns - count,
                count * sizeof(uint16_t));
  }
  return tail;
}

template <bool kTwoLeft, bool kTwoRight>
MOER_AMX void multiply(const TileProduct& in, TilePrefetch& upcoming) {
  publish(&in);
  const int64_t line = in.sums_line_bytes;
  const auto sums = [&](int right, int left) {
    return static_cast<std::byte*>(in.sums[right]) + left * kTileSide * line;
  };
  if (in.adds) {
    _tile_loadd(0, sums(0, 0), line);
    if constexpr (kTwoLeft) _tile_loadd(1, sums(0, 1), line);
    if constexpr (kTwoRight) _tile_loadd(2, sums(1, 0), line);
    if constexpr (kTwoLeft && kTwoRight) _tile_loadd(3, sums(1, 1), line);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const int64_t steps = in.columns / kTileColumns;
  TilePrefetch ahead = upcoming;  // a local stays in registers
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t column = step * kTileColumns;
    add_step<kTwoLeft, kTwoRight>(in, step, in.left[0] + column, in.left[1] + column,
                                  in.left_stride * int64_t{sizeof(uint16_t)});
    ahead.left.advance(kTileColumns);
    ahead.right.advance(kTileColumns);
  }
  upcoming = ahead;
  if (in.columns % kTileColumns != 0) {
    const Tile tails[2] = {copy_tail(in.left[0], in), copy_tail(in.left[1], in)};
    publish(tails);
    add_step<kTwoLeft, kTwoRight>(in, steps, tails, tails + 1, kRowBytes);
    publish(tails);
  }
  _tile_stored(0, sums(0, 0), line);
  if constexpr (kTwoLeft) _tile_stored(1, sums(0, 1), line);
  if constexpr (kTwoRight) _tile_stored(2, sums(1, 0), line);
  if constexpr (kTwoLeft && kTwoRight) _tile_stored(3, sums(1, 1), line);
  publish(&in);
}

// GCC ignores a constructor's target attribute.
MOER_AMX void configure() { _tile_loadconfig(&kConfiguration); }
MOER_AMX void release() { _tile_release(); }

}  // namespace

TileRegisters::TileRegisters() { configure(); }

// Or Linux would save their 8 KiB at each context switch.
TileRegisters::~TileRegisters() { release(); }

void multiply_tiles(const TileRegisters& /*held*/, const TileProduct& in, TilePrefetch& upcoming) {
  if (in.two_left) {
    return in.two_right ? multiply<true, true>(in, upcoming) : multiply<true, false>(in, upcoming);
  }
  in.two_right ? multiply<false, true>(in, upcoming) : multiply<false, false>(in, upcoming);
}

}  // namespace moe_router::cpu_amx
