// Cuts a chunk into runs, and puts each output's scale for each run in its lane.
#pragma once

#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

inline void set_unscaled(Runs& runs) {
  runs.count = 1;
  std::fill(std::begin(runs.scales[0]), std::end(runs.scales[0]), 1.0F);
}

// Cuts inputs `k` to `k + depth` - 1. Returns the first run's column of the grid.
inline int64_t cut_runs(const Weight& weight, int64_t k, int64_t depth, Runs& runs) {
  const int64_t size = weight.scales.block_k, last = std::min(k + depth, weight.k);
  const int64_t column = weight.scales.grid ? k / size : 0;
  int count = 0;
  for (int64_t end = (column + 1) * size; weight.scales.grid && end < last; end += size) {
    runs.ends[count++] = static_cast<int>(end - k);
  }
  runs.ends[count++] = static_cast<int>(depth);
  runs.count = count;
  return column;
}

#if HWY_TARGET != HWY_SCALAR
// Scales are read 16 bytes of each row at a time, and transposed like weights.
constexpr int64_t kWindowBytes = 16;

// The scale of type kDtype that starts at byte `at` of the words.
template <moer_dtype kDtype>
MOER_INLINE Floats scale_at(const Ints (&words)[4], int at) {
  const Ints low = shift_right(words[at / 4], at % 4 * 8);
  const auto all = [](uint32_t bits) MOER_LAMBDA { return hn::Set(kInts, int32_t(bits)); };
  const auto as_floats = [](Ints bits) MOER_LAMBDA { return hn::BitCast(kFloats, bits); };
  if constexpr (kDtype == MOER_F32) {
    return as_floats(low);
  } else if constexpr (kDtype == MOER_BF16) {
    return widen_half(low, 0);
  } else if constexpr (kDtype == MOER_E8M0) {
    // 0 is 2^-127, and 255 is NaN.
    const Ints bits = hn::ShiftLeft<23>(hn::And(low, all(0xFF)));
    return as_floats(hn::IfThenElse(hn::Eq(bits, all(0x7F800000)), all(kit::kNanBits),
                                    hn::Max(bits, all(1U << 22))));
  } else {
    // As f32 with its own exponent bias, a subnormal has half the step that it should have.
    constexpr int kMantissa = kDtype == MOER_F16 ? 10 : 3, kBias = kDtype == MOER_F16 ? 15 : 7;
    constexpr int kSign = kDtype == MOER_F16 ? 15 : 7;
    const Ints magnitude = hn::And(low, all((1U << kSign) - 1));
    const Ints shifted = hn::ShiftLeft<23 - kMantissa>(magnitude);
    const Floats normal = as_floats(hn::Add(shifted, all((127U - kBias) << 23)));
    const Floats least_normal = as_floats(all((128U - kBias) << 23));
    const Floats finite = hn::Min(normal, hn::Sub(hn::Add(normal, normal), least_normal));
    const auto is_special = hn::Gt(magnitude, all(kDtype == MOER_F16 ? 0x7BFF : 0x7E));
    const Ints bits =
        hn::IfThenElse(is_special, hn::Or(shifted, all(0x7F800000)), hn::BitCast(kInts, finite));
    return hn::CopySignToAbs(as_floats(bits), as_floats(hn::ShiftLeft<31 - kSign>(low)));
  }
}

// For a whole vector of rows that each have at least kWindowBytes of adjacent scales.
template <moer_dtype kDtype>
void transpose_scales(const std::byte* rows, int64_t stride, int64_t row_bytes, int64_t column,
                      int64_t first, Runs& runs) {
  constexpr int kSize = kit::size_of(kDtype);
  const int count = runs.count;
  for (int run = 0; run < count;) {
    const int64_t wanted = (column + run) * kSize;
    const int64_t start = std::min(wanted, row_bytes - kWindowBytes);
    Ints words[4];
    MOER_UNROLL for (int i = 0; i < 4; ++i) {
      words[i] = load_blocks([&](int block) { return rows + (4 * block + i) * stride + start; });
    }
    transpose(words);
    for (auto at = int(wanted - start); at < kWindowBytes && run < count; at += kSize, ++run) {
      hn::Store(scale_at<kDtype>(words, at), kFloats, runs.scales[run] + first);
    }
  }
}
#endif

// Fills the scales of `outputs` outputs from `n` on, for runs that start at the grid's `column`.
inline HWY_NOINLINE void load_scales(const Weight& weight, int64_t n, int64_t outputs,
                                     int64_t column, Runs& runs) {
  const Scales& scales = weight.scales;
  const kit::Stack& grid = scales.grid;
  const auto grid_row = [&](int64_t lane) {
    const int64_t output = scales.first_n + std::min(n + lane, weight.n - 1);
    return scales.block_n == 1 ? output : output / scales.block_n;
  };
  if (const int64_t row = grid_row(0); row == grid_row(outputs - 1)) {
    for (int run = 0; run < runs.count; ++run) {
      std::fill_n(runs.scales[run], kMaxPanelWidth, grid.number(0, row, column + run));
    }
    return;
  }
  int64_t first = 0;
#if HWY_TARGET != HWY_SCALAR
  const int64_t size = kit::size_of(grid.dtype), stride = grid.output_stride * size;
  const int64_t row_bytes = divide_up(weight.k, scales.block_k) * size;
  if (scales.block_n == 1 && grid.input_stride == 1 && row_bytes >= kWindowBytes) {
    const auto transpose_some = grid.dtype == MOER_E8M0      ? transpose_scales<MOER_E8M0>
                                : grid.dtype == MOER_F8_E4M3 ? transpose_scales<MOER_F8_E4M3>
                                : grid.dtype == MOER_BF16    ? transpose_scales<MOER_BF16>
                                : grid.dtype == MOER_F16     ? transpose_scales<MOER_F16>
                                                             : transpose_scales<MOER_F32>;
    for (; first < outputs && n + first + kLanes <= weight.n; first += kLanes) {
      const auto* rows = static_cast<const std::byte*>(grid.data) + grid_row(first) * stride;
      transpose_some(rows, stride, row_bytes, column, first, runs);
    }
  }
#endif
  for (; first < outputs; ++first) {
    const int64_t row = grid_row(first);
    for (int run = 0; run < runs.count; ++run) {
      runs.scales[run][first] = grid.number(0, row, column + run);
    }
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
