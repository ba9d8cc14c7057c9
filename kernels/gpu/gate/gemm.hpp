// The gate's GEMM, in the contract's order: each logit is a sum, first to last, of chains of 256
// fused multiply-adds from zero. Tensor cores round otherwise, so it uses none.
//
// A block makes a tile of tokens by experts. It stages a slice of the columns of both operands in
// shared memory as f32, while the next slice is on its way to registers:
//
//             slice                                    experts of the tile
//   tokens  | . . . . |  hidden states               lane 0  lane 1  ...  lane 0  lane 1  ...
//           | . . . . |                     tokens |   a       b            a       b
//   experts | . . . . |  weight                    |   a       b            a       b
//           | . . . . |                            |   c       d            c       d
//
// Thread a owns neighbouring tokens, which its warp reads by broadcast, and experts that are far
// apart, so that neighbouring lanes read different banks.
//
// Few tokens make too few tiles to fill a GPU. Each chain then has a block of its own, and the next
// kernel adds up the chains' sums.
#pragma once

#include <cmath>

#include "gpu/divisor.hpp"
#include "gpu/elements.hpp"

namespace moe_router::simt {

constexpr int kChainLength = 256;

// What a thread loads at once: one vector of 16-bit elements, or two of f32.
constexpr int kLoadColumns = 8;

struct GemmOperand {
  Matrix matrix;
  bool vectorized;  // it has vector rows, of a multiple of kLoadColumns
};

// A block's share of a GEMM.
struct GemmTile {
  int first_token, first_expert;
  int part;  // of the columns
};

struct GemmJob {
  GemmOperand hidden, weight;  // the weight may have more columns, of zeros
  Divisor token_tiles, expert_tiles;
  int32_t part_columns;  // whole chains
  float* sums;           // by part, token and expert
  int64_t token_stride;

  template <class Kernel>
  [[nodiscard]] MOER_DEVICE GemmTile tile_of(int block) const {
    const int rest = expert_tiles.quotient(block);
    return {token_tiles.remainder(rest) * Kernel::kTokens,
            expert_tiles.remainder(block) * Kernel::kExperts, token_tiles.quotient(rest)};
  }

  // Takes a token and an expert of the tile, and skips those that the GEMM lacks.
  MOER_DEVICE void store(const GemmTile& tile, int token, int expert, float sum) const {
    token += tile.first_token;
    expert += tile.first_expert;
    if (token >= hidden.matrix.rows || expert >= weight.matrix.rows) return;
    sums[(tile.part * hidden.matrix.rows + token) * token_stride + expert] = sum;
  }
};

// Writes kLoadColumns elements as two vectors of f32.
template <moer_dtype kDtype>
MOER_DEVICE void store_widened(const Vector* from, Vector* to) {
  constexpr int kPerVector = kVectorBytes / kit::size_of(kDtype);
  unrolled<2>([&](int half) {
    Vector floats;
    unrolled<4>([&](int i) {
      const int index = 4 * half + i;
      floats.words[i] =
          kit::bits_of(element_of<kDtype>(from[index / kPerVector], index % kPerVector));
    });
    to[half] = floats;
  });
}

// A tile's rows of one operand on their way to shared memory. What the matrix lacks is 0, which
// leaves a chain's sum as it is.
template <int kRows, int kSlice>
class StagedOperand {
 public:
  // The padding puts the same column of neighbouring rows in different banks.
  static constexpr int kPitch = kSlice + 4;
  static constexpr int kWords = kRows * kPitch;

  MOER_DEVICE StagedOperand(const GemmOperand& operand, int first_row, int thread, uint32_t* shared)
      : operand_(operand), first_row_(first_row), thread_(thread), shared_(shared) {}

  // Starts the loads of the slice from `first_column` on, and does not wait for them.
  MOER_DEVICE void fetch(int first_column) {
    const kit::View& view = operand_.matrix.view;
    with_elements(view, [&](auto* elements) {
      const auto* start = elements + first_row_ * view.stride + first_column;
      if (!operand_.vectorized) return fetch_elements(start, first_column);
      each_load([&](int j, int row, int column) {
        loaded_[j][0] = loaded_[j][1] = {};
        if (!holds(row, first_column + column)) return;
        const auto* from = reinterpret_cast<const Vector*>(start + row * view.stride + column);
        loaded_[j][0] = from[0];
        if (sizeof(*start) * kLoadColumns > kVectorBytes) loaded_[j][1] = from[1];
      });
    });
  }

  // Writes the slice that was fetched.
  MOER_DEVICE void stage() {
    const moer_dtype dtype = operand_.matrix.view.dtype;
    if (!operand_.vectorized) {
      uint32_t* to = shared_ + element_row() * kPitch + element_column();
      return unrolled<kElements>(
          [&](int i) { to[i * kElementRows * kPitch] = kit::bits_of(widen(dtype, element(i))); });
    }
    with_float_type(dtype, [&](auto type) {
      each_load([&](int j, int row, int column) {
        store_widened<decltype(type)::value>(loaded_[j], &at(row, column));
      });
    });
  }

  // Four columns of the slice.
  [[nodiscard]] MOER_DEVICE Vector& at(int row, int column) const {
    return *reinterpret_cast<Vector*>(shared_ + row * kPitch + column);
  }

 private:
  static constexpr int kLoadsPerRow = kSlice / kLoadColumns;
  static constexpr int kLoads = (kRows * kLoadsPerRow + kMaxThreads - 1) / kMaxThreads;

  [[nodiscard]] MOER_DEVICE bool holds(int row, int column) const {
    return first_row_ + row < operand_.matrix.rows && column < operand_.matrix.columns;
  }

  template <class Step>
  MOER_DEVICE void each_load(Step step) const {
    unrolled<kLoads>([&](int j) {
      const auto load = static_cast<unsigned>(j * kMaxThreads + thread_);
      if (kRows * kLoadsPerRow % kMaxThreads == 0 || load < kRows * kLoadsPerRow) {
        step(j, static_cast<int>(load / kLoadsPerRow),
             static_cast<int>(load % kLoadsPerRow * kLoadColumns));
      }
    });
  }

  // Of unaligned rows a thread takes one column, and keeps an element in each word of `loaded_`.
  static constexpr int kElementRows = kMaxThreads / kSlice;
  static constexpr int kElements = kRows / kElementRows;
  static_assert(kElements * kMaxThreads == kRows * kSlice);

  [[nodiscard]] MOER_DEVICE int element_row() const { return thread_ / unsigned{kSlice}; }
  [[nodiscard]] MOER_DEVICE int element_column() const { return thread_ % unsigned{kSlice}; }
  MOER_DEVICE uint32_t& element(int i) { return loaded_[i / kLoadColumns][i / 4 % 2].words[i % 4]; }

  template <class Element>
  MOER_DEVICE void fetch_elements(const Element* from, int first_column) {
    const Matrix& matrix = operand_.matrix;
    const int rows = first_column + element_column() < matrix.columns
                         ? static_cast<int>(matrix.rows) - first_row_ - element_row()
                         : 0;
    from += element_row() * matrix.view.stride + element_column();
    unrolled<kElements>([&](int i) {
      element(i) = i * kElementRows < rows ? *from : 0U;
      from += kElementRows * matrix.view.stride;
    });
  }

  const GemmOperand& operand_;
  int first_row_;
  int thread_;
  uint32_t* shared_;
  Vector loaded_[kLoads][2] = {};
};

// All kMaxThreads threads stage the operands, and those that the tile needs also multiply.
template <int kTileTokens, int kTileExperts, int kSlice, int kOwnTokens, int kOwnExperts>
struct Gemm {
  using Job = GemmJob;
  using Hidden = StagedOperand<kTileTokens, kSlice>;
  using Weight = StagedOperand<kTileExperts, kSlice>;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kExperts = kTileExperts;
  static constexpr int kSharedWords = Hidden::kWords + Weight::kWords;
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const GemmTile tile = job.tile_of<Gemm>(block.index());
    const int start = tile.part * job.part_columns;
    const int end = smaller(start + job.part_columns, static_cast<int>(job.hidden.matrix.columns));

    const int thread = thread_of(block);
    const int own_token = thread / kExpertStep * kOwnTokens;
    const int own_expert = thread % kExpertStep;
    const bool multiplies = own_token < kTokens &&
                            tile.first_token + own_token < job.hidden.matrix.rows &&
                            tile.first_expert + own_expert < job.weight.matrix.rows;

    Hidden hidden(job.hidden, tile.first_token, thread, block.shared());
    Weight weight(job.weight, tile.first_expert, thread, block.shared() + Hidden::kWords);
    weight.fetch(start);
    hidden.fetch(start);
    Sums chains = {};
    Sums totals = {};
    MOER_NO_UNROLL
    for (int column = start; column < end; column += kSlice) {
      weight.stage();
      hidden.stage();
      block.sync_block();
      const int next = column + kSlice;
      if (next < end) {
        weight.fetch(next);
        hidden.fetch(next);
      }
      if (multiplies) multiply_slice(hidden, own_token, weight, own_expert, chains);
      if (next % kChainLength == 0 || next >= end) {
        unrolled<kOwnTokens, kOwnExperts>([&](int i, int j) {
          totals[i][j] += chains[i][j];
          chains[i][j] = 0.0F;
        });
      }
      block.sync_block();
    }

    if (!multiplies) return;
    unrolled<kOwnTokens, kOwnExperts>([&](int i, int j) {
      job.store(tile, own_token + i, own_expert + j * kExpertStep, totals[i][j]);
    });
  }

 private:
  using Sums = float[kOwnTokens][kOwnExperts];
  static constexpr int kExpertStep = kExperts / kOwnExperts;
  static_assert(kTokens / kOwnTokens * kExpertStep <= kMaxThreads &&
                kSharedWords <= kMaxSharedWords);
  static_assert(kChainLength % kSlice == 0);

  static MOER_DEVICE void multiply_slice(const Hidden& hidden, int own_token, const Weight& weight,
                                         int own_expert, Sums& chains) {
    // Enough columns at a time for the loads from shared memory to run ahead of the arithmetic.
    constexpr int kUnroll = kOwnTokens * kOwnExperts == 1 ? 64 : 16;
    MOER_NO_UNROLL
    for (int first = 0; first < kSlice; first += kUnroll) {
      unrolled<kUnroll / 4>([&](int step) {
        Vector states[kOwnTokens];
        Vector weights[kOwnExperts];
        unrolled<kOwnTokens>(
            [&](int i) { states[i] = hidden.at(own_token + i, first + 4 * step); });
        unrolled<kOwnExperts>(
            [&](int j) { weights[j] = weight.at(own_expert + j * kExpertStep, first + 4 * step); });
        unrolled<4>([&](int c) {
          unrolled<kOwnTokens, kOwnExperts>([&](int i, int j) {
            chains[i][j] = ::fmaf(element_of<MOER_F32>(states[i], c),
                                  element_of<MOER_F32>(weights[j], c), chains[i][j]);
          });
        });
      });
    }
  }
};

// At decode a whole chain is loaded at once, and a thread has one: its 256 steps are the critical
// path. With more tokens, larger shares save traffic to shared memory.
using FewTokensGemm = Gemm<4, 32, kChainLength, 1, 1>;
using SomeTokensGemm = Gemm<16, 32, 128, 4, 2>;
using ManyTokensGemm = Gemm<64, 64, 32, 4, 4>;

}  // namespace moe_router::simt
