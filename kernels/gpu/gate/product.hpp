// The gate's matrix product, in the contract's order: each logit is a sum, first to last, of chains
// of 256 fused multiply-adds from zero. Tensor cores round otherwise, so it uses none.
//
// A block makes a tile of rows by experts. It stages a slice of the columns of both operands in
// shared memory as f32, while the next slice is on its way to registers:
//
//            slice                                   experts of the tile
//   rows   | . . . . |  hidden states              lane 0  lane 1  ...  lane 0  lane 1  ...
//          | . . . . |                      rows |   a       b            a       b
//   experts| . . . . |  weight                   |   a       b            a       b
//          | . . . . |                           |   c       d            c       d
//
// Thread a owns neighbouring rows, which its warp reads by broadcast, and experts that are far
// apart, so that neighbouring lanes read different banks.
//
// Few rows make too few tiles to fill a GPU. Each chain then has a block of its own, and the next
// kernel adds up the chains' sums.
#pragma once

#include <cmath>

#include "gpu/vectors.hpp"

namespace moe_router::simt {

constexpr int kChainLength = 256;

// What a thread loads at once: one vector of 16-bit elements, or two of f32.
constexpr int kLoadColumns = 8;

struct ProductOperand {
  Matrix matrix;
  bool vectorized;  // it has vector rows, of a multiple of kLoadColumns
};

struct ProductJob {
  ProductOperand hidden, weight;  // the weight may have more columns, of zeros
  int32_t row_tiles, expert_tiles;
  int32_t part_columns;  // a block's share of the columns: whole chains
  float* sums;           // by part, row and expert
  int64_t row_stride;
};

// A tile's rows of one operand on their way to shared memory. What the matrix lacks is 0, which
// leaves a chain's sum as it is.
template <int kRows, int kSlice>
class StagedOperand {
 public:
  // The padding puts the same column of neighbouring rows in different banks.
  static constexpr int kPitch = kSlice + 4;
  static constexpr int kWords = kRows * kPitch;

  MOER_DEVICE StagedOperand(const ProductOperand& operand, int first_row, int thread,
                            uint32_t* shared)
      : operand_(operand), first_row_(first_row), thread_(thread), shared_(shared) {}

  // Starts the loads of the slice from `first_column` on, and does not wait for them.
  MOER_DEVICE void fetch(int first_column) {
    if (!operand_.vectorized) return;
    const kit::View& view = operand_.matrix.view;
    const bool wide = view.dtype == MOER_F32;
    each_load([&](int j, int row, int column) {
      loaded_[j][0] = loaded_[j][1] = {};
      if (!holds(row, first_column + column)) return;
      const int64_t element = (first_row_ + row) * view.stride + first_column + column;
      const auto* from = reinterpret_cast<const Vector*>(static_cast<const char*>(view.data) +
                                                         element * (wide ? 4 : 2));
      loaded_[j][0] = from[0];
      if (wide) loaded_[j][1] = from[1];
    });
  }

  // Writes the slice that was fetched.
  MOER_DEVICE void stage(int first_column) const {
    const moer_dtype dtype = operand_.matrix.view.dtype;
    if (!operand_.vectorized) {
      stage_by_elements(first_column);
    } else if (dtype == MOER_BF16) {
      stage_loaded<MOER_BF16>();
    } else if (dtype == MOER_F16) {
      stage_loaded<MOER_F16>();
    } else {
      stage_loaded<MOER_F32>();
    }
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

  template <moer_dtype kDtype>
  MOER_DEVICE void stage_loaded() const {
    constexpr int kPerVector = kVectorBytes / kit::size_of(kDtype);
    each_load([&](int j, int row, int column) {
      unrolled<2>([&](int half) {
        Vector floats;
        unrolled<4>([&](int i) {
          const int index = 4 * half + i;
          floats.words[i] =
              kit::bits_of(element_of<kDtype>(loaded_[j][index / kPerVector], index % kPerVector));
        });
        at(row, column + 4 * half) = floats;
      });
    });
  }

  MOER_DEVICE void stage_by_elements(int first_column) const {
    MOER_UNROLL_4
    for (int i = thread_; i < kRows * kSlice; i += kMaxThreads) {
      const int row = i / kSlice;
      const int column = first_column + i % kSlice;
      shared_[row * kPitch + i % kSlice] =
          holds(row, column) ? kit::bits_of(operand_.matrix.view.number(first_row_ + row, column))
                             : 0U;
    }
  }

  const ProductOperand& operand_;
  int first_row_;
  int thread_;
  uint32_t* shared_;
  Vector loaded_[kLoads][2] = {};
};

// All kMaxThreads threads stage the operands, and those that the tile needs also multiply.
template <int kTileRows, int kTileExperts, int kSlice, int kOwnRows, int kOwnExperts>
struct Product {
  using Job = ProductJob;
  using Hidden = StagedOperand<kTileRows, kSlice>;
  using Weight = StagedOperand<kTileExperts, kSlice>;
  static constexpr int kRows = kTileRows;
  static constexpr int kExperts = kTileExperts;
  static constexpr int kSharedWords = Hidden::kWords + Weight::kWords;
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const int first_expert = block.index() % job.expert_tiles * kExperts;
    const int first_row = block.index() / job.expert_tiles % job.row_tiles * kRows;
    const int part = block.index() / job.expert_tiles / job.row_tiles;
    const int start = part * job.part_columns;
    const int end = smaller(start + job.part_columns, static_cast<int>(job.hidden.matrix.columns));

    const int thread = thread_of(block);
    const int own_row = thread / kExpertStep * kOwnRows;
    const int own_expert = thread % kExpertStep;
    const bool multiplies = own_row < kRows && first_row + own_row < job.hidden.matrix.rows &&
                            first_expert + own_expert < job.weight.matrix.rows;

    Hidden hidden(job.hidden, first_row, thread, block.shared());
    Weight weight(job.weight, first_expert, thread, block.shared() + Hidden::kWords);
    weight.fetch(start);
    hidden.fetch(start);
    Sums chains = {};
    Sums totals = {};
    MOER_NO_UNROLL
    for (int column = start; column < end; column += kSlice) {
      weight.stage(column);
      hidden.stage(column);
      block.sync_block();
      const int next = column + kSlice;
      if (next < end) {
        weight.fetch(next);
        hidden.fetch(next);
      }
      if (multiplies) multiply_slice(hidden, own_row, weight, own_expert, chains);
      if (next % kChainLength == 0 || next >= end) {
        each_own([&](int i, int j) {
          totals[i][j] += chains[i][j];
          chains[i][j] = 0.0F;
        });
      }
      block.sync_block();
    }

    if (!multiplies) return;
    each_own([&](int i, int j) {
      const int row = first_row + own_row + i;
      const int expert = first_expert + own_expert + j * kExpertStep;
      if (row >= job.hidden.matrix.rows || expert >= job.weight.matrix.rows) return;
      job.sums[(part * job.hidden.matrix.rows + row) * job.row_stride + expert] = totals[i][j];
    });
  }

 private:
  using Sums = float[kOwnRows][kOwnExperts];
  static constexpr int kExpertStep = kExperts / kOwnExperts;
  static_assert(kRows / kOwnRows * kExpertStep <= kMaxThreads && kSharedWords <= kMaxSharedWords);
  static_assert(kChainLength % kSlice == 0);

  template <class Step>
  static MOER_DEVICE void each_own(Step step) {
    unrolled<kOwnRows>([&](int i) { unrolled<kOwnExperts>([&](int j) { step(i, j); }); });
  }

  static MOER_DEVICE void multiply_slice(const Hidden& hidden, int own_row, const Weight& weight,
                                         int own_expert, Sums& chains) {
    // Enough columns at a time for the loads from shared memory to run ahead of the arithmetic.
    constexpr int kUnroll = kOwnRows * kOwnExperts == 1 ? 64 : 16;
    MOER_NO_UNROLL
    for (int first = 0; first < kSlice; first += kUnroll) {
      unrolled<kUnroll / 4>([&](int step) {
        Vector states[kOwnRows];
        Vector weights[kOwnExperts];
        unrolled<kOwnRows>([&](int i) { states[i] = hidden.at(own_row + i, first + 4 * step); });
        unrolled<kOwnExperts>(
            [&](int j) { weights[j] = weight.at(own_expert + j * kExpertStep, first + 4 * step); });
        unrolled<4>([&](int c) {
          each_own([&](int i, int j) {
            chains[i][j] = ::fmaf(element_of<MOER_F32>(states[i], c),
                                  element_of<MOER_F32>(weights[j], c), chains[i][j]);
          });
        });
      });
    }
  }
};

// At decode a whole chain is loaded at once, and a thread has one: its 256 steps are the critical
// path. With more rows, larger shares save traffic to shared memory.
using FewRowsProduct = Product<4, 32, kChainLength, 1, 1>;
using SomeRowsProduct = Product<16, 32, 128, 4, 2>;
using ManyRowsProduct = Product<64, 64, 32, 4, 4>;

}  // namespace moe_router::simt
