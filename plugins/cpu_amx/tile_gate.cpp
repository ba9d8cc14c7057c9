#include "cpu_amx/tile_gate.hpp"

#include <cstring>

#include "cpu_amx/tiles.hpp"

namespace moe_router::cpu_amx {
namespace {

using gemm::Block;
using kit::divide_up;

// A tile always costs 16 rows. Below this many, cpu_generic's kernel is as quick.
constexpr int64_t kMinRows = 3;
constexpr int64_t kMaxRows = 256;

// The right side is packed a run of columns at a time, which stays in L2 beside the sums and the
// next run.
constexpr int64_t kMaxPackedTiles = 256;

constexpr int64_t tiles_in(int64_t rows) { return divide_up(rows, kTileSide); }

constexpr int64_t steps_in(int64_t columns) { return divide_up(columns, kTileColumns); }

// A block's rows of hidden states, or its experts' rows of the weight.
struct Side {
  kit::View matrix;
  int64_t first, end;

  [[nodiscard]] int64_t rows() const { return end - first; }
  [[nodiscard]] int64_t tiles() const { return tiles_in(rows()); }
  [[nodiscard]] const uint16_t* at(int64_t row, int64_t column) const {
    return matrix.row<const uint16_t>(row) + column;
  }
  // In place, a last tile that would overhang moves back, and repeats some rows.
  [[nodiscard]] int64_t start_in_place(int64_t tile) const {
    return std::min(first + tile * kTileSide, end - kTileSide);
  }

  // Spreads the fetching of each row's `steps` tiles over `work_per_row`.
  [[nodiscard]] gemm::Prefetcher prefetcher(int64_t row, int64_t column, int64_t steps,
                                            int64_t work_per_row) const {
    constexpr int64_t kSize = sizeof(uint16_t);
    return {at(row, column), steps * kTileColumns * kSize, matrix.stride * kSize,
            std::max(work_per_row, steps)};
  }
};

// One block's product. The side with fewer rows is the right-hand operand, which is packed.
// Scratch holds the sums as [right tile][left tile], and then the packed run as [right tile][step].
class TiledBlock {
 public:
  TiledBlock(const gemm::Kernel& kernel, const kit::View& weight, const Block& block)
      : kernel_(kernel),
        block_(block),
        left_{block.a, 0, block.m},
        right_{weight, block.first_n, block.end_n},
        // The left side must fill a tile. A thread's short share of experts borrows earlier ones.
        packs_weight_(left_.rows() > std::max(right_.rows(), kTileSide)),
        sums_(reinterpret_cast<Tile*>(block.scratch)),
        packed_(sums_ + left_.tiles() * right_.tiles()) {
    if (!packs_weight_) std::swap(left_, right_);
  }

  void multiply() const {
    const TileRegisters registers;
    const int64_t run = kMaxPackedTiles / right_.tiles() * kTileColumns;
    for (int64_t column = 0; column < block_.k; column += run) {
      multiply_run(registers, column, std::min(run, block_.k - column));
    }
    store_logits();
  }

 private:
  // Transposes the words of one tile of a side's rows, which end at `row_size`.
  void pack(const Side& side, int64_t row_size, int64_t tile, int64_t column, int64_t steps,
            Tile* to) const {
    kernel_.pack_bf16(gemm::weight_of(side.matrix, side.end, row_size),
                      side.first + tile * kTileSide, kTileSide, column, steps * kTileColumns,
                      reinterpret_cast<std::byte*>(to));
  }

  void multiply_run(const TileRegisters& registers, int64_t column, int64_t columns) const {
    const int64_t steps = steps_in(columns);
    const int64_t lefts = left_.tiles(), rights = right_.tiles();
    for (int64_t tile = 0; tile < rights; ++tile) {
      pack(right_, block_.k, tile, column, steps, packed_ + tile * steps);
    }
    // Each pass over two left tiles takes two right ones. A single pass is left to the hardware's
    // prefetcher. Later passes find their tiles in cache, and have time to fetch the next.
    const bool prefetches = rights > 2;
    const int64_t work_per_pair = divide_up(rights, 2) * steps * kTileColumns;
    const int64_t next_run = column + columns;
    const bool is_last_run = next_run == block_.k;
    TilePrefetch upcoming;
    if (prefetches && !is_last_run) {
      upcoming.right = right_.prefetcher(right_.first, next_run, steps,
                                         divide_up(lefts, 2) * work_per_pair / right_.rows());
    }
    for (int64_t left = 0; left < lefts; left += 2) {
      const bool wraps = left + 2 >= lefts;
      upcoming.left = {};
      if (prefetches && !(wraps && is_last_run)) {
        upcoming.left =
            left_.prefetcher(left_.start_in_place(wraps ? 0 : left + 2), wraps ? next_run : column,
                             steps, work_per_pair / (2 * kTileSide));
      }
      for (int64_t right = 0; right < rights; right += 2) {
        Tile* sums = sums_ + right * lefts + left;
        const TileProduct product{.two_left = left + 1 < lefts,
                                  .two_right = right + 1 < rights,
                                  .left = {left_.at(left_.start_in_place(left), column),
                                           left_.at(left_.start_in_place(left + 1), column)},
                                  .left_stride = left_.matrix.stride,
                                  .right = {packed_ + right * steps, packed_ + (right + 1) * steps},
                                  .columns = columns,
                                  .sums = {sums, sums + lefts},
                                  .adds = column > 0};
        multiply_tiles(registers, product, upcoming);
      }
    }
  }

  void store_logits() const {
    Tile* sums = sums_;
    for (int64_t right = right_.first; right < right_.end; right += kTileSide) {
      for (int64_t tile = 0; tile < left_.tiles(); ++tile, ++sums) {
        const int64_t left = left_.start_in_place(tile);
        if (packs_weight_) {
          store_tile(*sums, left, right);
        } else {
          // Packing transposes words, so it also turns f32 [expert][row] into [row][expert].
          Tile by_row;
          pack({{sums, kTileColumns, MOER_BF16}, 0, kTileSide}, kTileColumns, 0, 0, 1, &by_row);
          store_tile(by_row, right, left);
        }
      }
    }
  }

  // The experts before the block's first are another thread's. Those past its last are padding.
  void store_tile(const Tile& logits, int64_t first_row, int64_t first_expert) const {
    const int64_t skipped = std::max<int64_t>(block_.first_n - first_expert, 0);
    const int64_t rows = std::min(kTileSide, block_.m - first_row);
    float* to = block_.c + first_row * block_.c_stride + first_expert + skipped;
    for (int64_t row = 0; row < rows; ++row, to += block_.c_stride) {
      if (skipped == 0) {  // a constant size is copied inline
        std::memcpy(to, logits.words[row], kTileSide * sizeof(float));
      } else {
        std::memcpy(to, logits.words[row] + skipped, (kTileSide - skipped) * sizeof(float));
      }
    }
  }

  const gemm::Kernel& kernel_;
  const Block& block_;
  Side left_, right_;
  bool packs_weight_;
  Tile *sums_, *packed_;
};

}  // namespace

cpu_gate::Gate::BlockRows TileGate::block_rows() const { return {2 * kTileSide, kMaxRows}; }

int64_t TileGate::scratch_size(int64_t rows) const {
  const int64_t own = InPlaceGate::scratch_size(rows);
  if (!tiles_pay(rows)) return own;
  const int64_t tiles = tiles_in(rows) * tiles_in(experts()) +
                        std::min(kMaxPackedTiles, tiles_in(rows) * steps_in(hidden_size()));
  return std::max(own, tiles * int64_t{sizeof(Tile)});
}

bool TileGate::tiles_pay(int64_t rows) const { return experts() >= kTileSide && rows >= kMinRows; }

void TileGate::multiply(const Block& block) const noexcept {
  if (block.a.dtype != MOER_BF16 || !tiles_pay(block.m)) {
    return InPlaceGate::multiply(block);
  }
  const kit::View weight{const_cast<std::byte*>(weight_.data), weight_.n_stride / 2, MOER_BF16};
  TiledBlock(kernel_, weight, block).multiply();
}

}  // namespace moe_router::cpu_amx
