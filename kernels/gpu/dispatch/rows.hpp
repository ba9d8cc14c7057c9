// permute and combine. A warp takes a piece of one output row, so that even one token's rows spread
// over the device. A unit is a vector where the rows are aligned, and otherwise an element.
//
//   units     0 1 2 ... 31 | 32 33 ... 63 | ...
//   lanes     0 1 2 ... 31 |  0  1 ... 31 | ...
#pragma once

#include <cmath>

#include "gpu/elements.hpp"
#include "moe_router/kit/dispatch_batch.hpp"

namespace moe_router::simt {

struct Pieces {
  int64_t count;  // in all rows
  int64_t per_row;
  int64_t units_per_row;
  bool vectorized;

  // Calls step(row, the lane's first unit) for each piece of this warp.
  template <int kUnitsPerLane, BlockLike Block, class Step>
  MOER_DEVICE void each(const Block& block, Step step) const {
    const int warps = block.blocks() * block.warps();
    MOER_NO_UNROLL
    for (int64_t piece = block.index() * block.warps() + block.warp(); piece < count;
         piece += warps) {
      const int64_t row = piece / per_row;
      step(row, (piece - row * per_row) * kUnitsPerLane * Block::kWidth + block.lane());
    }
  }
};

template <class Unit>
MOER_DEVICE Unit* units_of(const kit::View& matrix, int64_t row) {
  return static_cast<Unit*>(start_of_row(matrix, row));
}

template <class Batch>
struct RowsJob {
  Batch batch;
  Pieces pieces;
};

struct Permute {
  static constexpr int kUnitsPerLane = 4;
  using Job = RowsJob<kit::PermuteBatch>;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const int64_t live_rows = job.batch.live_rows();
    job.pieces.each<kUnitsPerLane>(block, [&](int64_t row, int64_t unit) {
      const int32_t token = job.batch.token_of(row);
      if (row >= live_rows) return;
      if (job.pieces.vectorized) {
        copy<Vector, Block::kWidth>(job, token, row, unit);
      } else if (job.batch.rows.dtype == MOER_F32) {
        copy<uint32_t, Block::kWidth>(job, token, row, unit);
      } else {
        copy<uint16_t, Block::kWidth>(job, token, row, unit);
      }
    });
  }

 private:
  template <class Unit, int kWidth>
  static MOER_DEVICE void copy(const Job& job, int32_t token, int64_t row, int64_t first) {
    const int64_t remaining = job.pieces.units_per_row - first;
    Unit units[kUnitsPerLane] = {};
    if (token >= 0) {
      const Unit* from = units_of<Unit>(job.batch.hidden_states, token);
      unrolled<kUnitsPerLane>([&](int j) {
        if (j * kWidth < remaining) units[j] = from[first + j * kWidth];
      });
    }
    Unit* to = units_of<Unit>(job.batch.rows, row);
    unrolled<kUnitsPerLane>([&](int j) {
      if (j * kWidth < remaining) to[first + j * kWidth] = units[j];
    });
  }
};

struct Combine {
  static constexpr int kUnitsPerLane = 1;
  using Job = RowsJob<kit::CombineBatch>;

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    const moer_dtype dtype = job.batch.output.dtype;
    job.pieces.each<kUnitsPerLane>(block, [&](int64_t token, int64_t unit) {
      if (!job.pieces.vectorized) return sum_slots<ElementSum>(block, job, token, unit);
      with_float_type(dtype, [&](auto type) {
        sum_slots<VectorSum<decltype(type)::value>>(block, job, token, unit);
      });
    });
  }

 private:
  struct ElementSum {
    using Unit = uint32_t;
    float sum = 0.0F;

    static MOER_DEVICE Unit load(const kit::View& matrix, int64_t row, int64_t unit) {
      return load_bits(matrix, row, unit);
    }
    MOER_DEVICE void add(moer_dtype dtype, float weight, Unit unit) {
      sum = ::fmaf(weight, widen(dtype, unit), sum);
    }
    MOER_DEVICE void store(const kit::CombineBatch& batch, int64_t token, int64_t unit) const {
      batch.store(token, unit, sum);
    }
  };

  template <moer_dtype kDtype>
  struct VectorSum {
    using Unit = Vector;
    static constexpr int kCount = kVectorBytes / kit::size_of(kDtype);
    float sums[kCount] = {};

    static MOER_DEVICE Unit load(const kit::View& matrix, int64_t row, int64_t unit) {
      return units_of<Vector>(matrix, row)[unit];
    }
    MOER_DEVICE void add(moer_dtype /*dtype*/, float weight, const Unit& unit) {
      unrolled<kCount>(
          [&](int i) { sums[i] = ::fmaf(weight, element_of<kDtype>(unit, i), sums[i]); });
    }
    MOER_DEVICE void store(const kit::CombineBatch& batch, int64_t token, int64_t unit) const {
      Vector rounded{};
      unrolled<kCount>([&](int i) {
        const bool is_nan = (kit::bits_of(sums[i]) & 0x7FFFFFFFU) > 0x7F800000U;
        set_element<kDtype>(rounded, i, is_nan ? kit::float_of(kit::kNanBits) : sums[i]);
      });
      units_of<Vector>(batch.output, token)[unit] = rounded;
    }
  };

  // Each lane reads one slot's row and weight, and shuffles hand them round.
  template <class Sum, WarpLike Warp>
  static MOER_DEVICE void sum_slots(const Warp& warp, const Job& job, int64_t token, int64_t unit) {
    constexpr int kInFlight = 8;
    const kit::CombineBatch& batch = job.batch;
    const kit::CombineBatch::Live live = batch.live_rows();
    const bool inside = unit < job.pieces.units_per_row;
    Sum sum;
    MOER_NO_UNROLL
    for (int64_t first = 0; first < batch.width; first += kInFlight) {
      const int64_t slot = first + warp.lane() % kInFlight;
      const int32_t own_row = slot < batch.width ? batch.slot_rows.row<int32_t>(token)[slot] : -1;
      const uint32_t own_weight = slot < batch.width ? load_bits(batch.weights, token, slot) : 0U;
      const int32_t live_row = live.holds(own_row) ? own_row : -1;

      typename Sum::Unit units[kInFlight] = {};
      bool adds[kInFlight];
      unrolled<kInFlight>([&](int j) {
        const auto row = static_cast<int32_t>(warp.shuffle(live_row, j));
        adds[j] = inside && row >= 0;
        if (adds[j]) units[j] = Sum::load(batch.expert_outputs, row, unit);
      });
      unrolled<kInFlight>([&](int j) {
        const float weight = widen(batch.weights.dtype, warp.shuffle(own_weight, j));
        if (adds[j]) sum.add(batch.output.dtype, weight, units[j]);
      });
    }
    if (inside) sum.store(batch, token, unit);
  }
};

}  // namespace moe_router::simt
