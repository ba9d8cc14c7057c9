// The gate's GEMM at decode, for bf16 operands in aligned rows. gemm.hpp has the order of summing,
// and serves all other operands.
//
// A block takes one chain of a tile of tokens by experts, and loads all of it in one trip to
// memory. What is left is a chain's 256 dependent steps, and with many tokens the bandwidth of
// shared memory. So the weight stays bf16 there, and is widened between the steps.
#pragma once

#include "gpu/gate/gemm.hpp"

namespace moe_router::simt {

// A thread owns kOwn tokens by kOwn experts. Four warps multiply, one for each of a
// multiprocessor's schedulers, and the others only load.
template <int kOwn>
struct DecodeGemm {
  using Job = GemmJob;
  static constexpr int kTokens = 4 * kOwn * kOwn;
  static constexpr int kExperts = 32;
  // In vectors. The padding puts the same column of neighbouring rows in different banks.
  static constexpr int kWeightPitch = kChainLength / 8 + 1;
  static constexpr int kHiddenPitch = kChainLength / 4 + 1;
  static constexpr int kSharedWords = 4 * (kExperts * kWeightPitch + kTokens * kHiddenPitch);
  static constexpr bool kFeedsNextKernel = true;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const GemmTile tile = job.tile_of<DecodeGemm>(block.index());
    auto* weight = reinterpret_cast<Vector*>(block.shared());
    Vector* hidden = weight + kExperts * kWeightPitch;
    const int thread = thread_of(block);
    stage(job, tile, thread, weight, hidden);
    block.sync_block();

    // Lanes that read the same vector sit side by side, which halves the load's cost.
    const int token = thread / kExperts * kOwn * kOwn + thread % kOwn;
    const int expert = thread % kExperts / kOwn;
    if (token >= kTokens || tile.first_token + token >= job.hidden.matrix.rows) return;
    float chains[kOwn][kOwn] = {};
    multiply(hidden + token * kHiddenPitch, weight + expert * kWeightPitch, chains);
    unrolled<kOwn, kOwn>([&](int i, int j) {
      // The parts are summed from +0, and a lone part must be too.
      job.store(tile, token + i * kOwn, expert + j * kExpertStep, 0.0F + chains[i][j]);
    });
  }

 private:
  static constexpr int kExpertStep = kExperts / kOwn;
  static constexpr int kVectorsPerChain = kChainLength / kLoadColumns;
  static constexpr int kRowsPerLoad = kMaxThreads / kVectorsPerChain;

  // Every kRowsPerLoad-th row from `row` on. What the matrix lacks stays 0.
  template <int kCount>
  static MOER_DEVICE void load(const Matrix& matrix, int row, int column, Vector (&to)[kCount]) {
    const uint16_t* from = matrix.view.row<uint16_t>(row) + column;
    unrolled<kCount>([&](int j) {
      if (row + j * kRowsPerLoad >= static_cast<int>(matrix.rows)) return;
      to[j] = *reinterpret_cast<const Vector*>(from + j * kRowsPerLoad * matrix.view.stride);
    });
  }

  static MOER_DEVICE void stage(const Job& job, const GemmTile& tile, unsigned thread,
                                Vector* weight, Vector* hidden) {
    constexpr int kWeightLoads = kExperts / kRowsPerLoad;
    constexpr int kHiddenLoads = (kTokens + kRowsPerLoad - 1) / kRowsPerLoad;
    const auto row = static_cast<int>(thread / kVectorsPerChain);
    const auto vector = static_cast<int>(thread % kVectorsPerChain);
    const int column = tile.part * kChainLength + vector * kLoadColumns;
    Vector weights[kWeightLoads] = {};
    Vector states[kHiddenLoads] = {};
    if (column < static_cast<int>(job.hidden.matrix.columns)) {
      load(job.weight.matrix, tile.first_expert + row, column, weights);
      if (row < kTokens) load(job.hidden.matrix, tile.first_token + row, column, states);
    }
    unrolled<kWeightLoads>(
        [&](int j) { weight[(row + j * kRowsPerLoad) * kWeightPitch + vector] = weights[j]; });
    if (row >= kTokens) return;
    unrolled<kHiddenLoads>([&](int j) {
      store_widened<MOER_BF16>(&states[j],
                               hidden + (row + j * kRowsPerLoad) * kHiddenPitch + 2 * vector);
    });
  }

  static MOER_DEVICE void multiply(const Vector* hidden, const Vector* weight,
                                   float (&chains)[kOwn][kOwn]) {
    // Enough vectors at a time for the loads from shared memory to run ahead of the arithmetic, and
    // few enough that cold code is soon fetched.
    constexpr int kUnroll = 16 / (kOwn * kOwn);
    MOER_NO_UNROLL
    for (int first = 0; first < kVectorsPerChain; first += kUnroll) {
      unrolled<kUnroll>([&](int step) {
        const int vector = first + step;
        Vector weights[kOwn];
        Vector states[kOwn][2];
        unrolled<kOwn>([&](int i) {
          weights[i] = weight[i * kExpertStep * kWeightPitch + vector];
          unrolled<2>([&](int half) {
            states[i][half] = hidden[i * kOwn * kHiddenPitch + 2 * vector + half];
          });
        });
        unrolled<kLoadColumns>([&](int c) {
          unrolled<kOwn, kOwn>([&](int i, int j) {
            chains[i][j] = ::fmaf(element_of<MOER_F32>(states[i][c / 4], c % 4),
                                  element_of<MOER_BF16>(weights[j], c), chains[i][j]);
          });
        });
      });
    }
  }
};

using FewTokensDecodeGemm = DecodeGemm<1>;
using SomeTokensDecodeGemm = DecodeGemm<2>;

}  // namespace moe_router::simt
