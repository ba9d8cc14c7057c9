// Puts each output's scale for each run in its lane.
#pragma once

#include "cpu/gemm/decode.hpp"
#include "cpu/gemm/transpose.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

inline void set_unscaled(Runs& runs) {
  runs.count = 1;
  std::fill(std::begin(runs.scales[0]), std::end(runs.scales[0]), 1.0F);
}

#if HWY_TARGET != HWY_SCALAR
// Scales are read 16 bytes of each row at a time, and transposed like weights.
constexpr int64_t kWindowBytes = 16;

// The scale of type kDtype in each word's low bits.
template <moer_dtype kDtype>
MOER_INLINE Floats scale_in(Ints low) {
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
    // With f32's exponent bias, a subnormal has half the step that it should have.
    static_assert(kDtype == MOER_F16);
    const Ints magnitude = hn::ShiftLeft<13>(hn::And(low, all(0x7FFF)));
    const Floats normal = as_floats(hn::Add(magnitude, all((127U - 15) << 23)));
    const Floats finite =
        hn::Min(normal, hn::Sub(hn::Add(normal, normal), hn::Set(kFloats, 0x1p-14F)));
    const Ints bits =
        hn::IfThenElse(hn::Gt(magnitude, all(0x7BFF << 13)), hn::Or(magnitude, all(0x7F800000)),
                       hn::BitCast(kInts, finite));
    return hn::CopySignToAbs(as_floats(bits), as_floats(hn::ShiftLeft<16>(low)));
  }
}

// For a whole vector of rows that each have at least kWindowBytes of adjacent scales. It may write
// a window's worth before and after the `count` columns.
template <moer_dtype kDtype>
void transpose_scales(const std::byte* rows, int64_t stride, int64_t row_bytes, int64_t first,
                      int64_t count, Floats* columns) {
  constexpr int kSize = kit::size_of(kDtype);
  for (int64_t done = 0; done < count; done += kWindowBytes / kSize) {
    const int64_t start = std::min((first + done) * kSize, row_bytes - kWindowBytes);
    Ints words[4];
    MOER_UNROLL for (int i = 0; i < 4; ++i) {
      words[i] = load_blocks([&](int block) { return rows + (4 * block + i) * stride + start; });
    }
    transpose(words);
    Floats* to = columns + (start / kSize - first);
    MOER_UNROLL for (const Ints& word : words) {
      if constexpr (kDtype == MOER_F8_E4M3) {
        Pairs<Fp8> pairs;
        Decoder<Fp8, Bf16>{kDtype}(word, pairs);
        MOER_UNROLL for (int i = 0; i < 4; ++i)* to++ = widen_half(pairs[i / 2], i % 2);
      } else {
        MOER_UNROLL for (int bit = 0; bit < 32; bit += 8 * kSize)* to++ =
            scale_in<kDtype>(shift_right(word, bit));
      }
    }
  }
}
#endif

// `count` columns of the grid from `first` on, for the vector of outputs at `n`.
inline void load_columns(const Weight& weight, int64_t n, int64_t first, int64_t count,
                         Floats* columns) {
  const Scales& scales = weight.scales;
  const kit::Stack& grid = scales.grid;
  const auto grid_row = [&](int64_t lane) {
    const int64_t output = scales.first_n + std::min(n + lane, weight.n - 1);
    return scales.block_n == 1 ? output : output / scales.block_n;
  };
  const int64_t row = grid_row(0);
  if (row == grid_row(kLanes - 1)) {
    for (int64_t i = 0; i < count; ++i)
      columns[i] = hn::Set(kFloats, grid.number(0, row, first + i));
    return;
  }
#if HWY_TARGET != HWY_SCALAR
  const int64_t size = kit::size_of(grid.dtype), stride = grid.output_stride * size;
  const int64_t row_bytes = scales.columns * size;
  if (scales.block_n == 1 && grid.input_stride == 1 && row_bytes >= kWindowBytes &&
      n + kLanes <= weight.n) {
    const auto transpose_some = grid.dtype == MOER_E8M0      ? transpose_scales<MOER_E8M0>
                                : grid.dtype == MOER_F8_E4M3 ? transpose_scales<MOER_F8_E4M3>
                                : grid.dtype == MOER_BF16    ? transpose_scales<MOER_BF16>
                                : grid.dtype == MOER_F16     ? transpose_scales<MOER_F16>
                                                             : transpose_scales<MOER_F32>;
    const auto* rows = static_cast<const std::byte*>(grid.data) + row * stride;
    return transpose_some(rows, stride, row_bytes, first, count, columns);
  }
#endif
  for (int64_t i = 0; i < count; ++i) {
    HWY_ALIGN float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = grid.number(0, grid_row(lane), first + i);
    columns[i] = hn::Load(kFloats, lanes);
  }
}

// The most inputs that load_scales takes.
constexpr int64_t kScaledDepth = 1024;

// Writes the scales of the vector of outputs at `n`, for the runs of `depth` inputs from `k` on, at
// `stride` floats apart. A run past the weight's end gets 1.
inline HWY_NOINLINE void load_scales(const Weight& weight, int64_t n, int64_t k, int64_t depth,
                                     float* to, int64_t stride) {
  const int run = run_depth(weight);
  const int64_t end = k + depth;
  if (weight.scales.grid) {
    constexpr int kSlack = 16;
    Floats columns[kSlack + kScaledDepth / kit::kBlockInputsUnit + kSlack];
    // In 32 bits, which older CPUs divide several times as fast.
    const auto block = static_cast<uint32_t>(weight.scales.block_k);
    const auto last = static_cast<uint32_t>(std::min(end, weight.k) - 1);
    const uint32_t first = static_cast<uint32_t>(k) / block;
    const Floats* column = columns + kSlack;
    load_columns(weight, n, first, last / block - first + 1, columns + kSlack);
    for (int64_t block_end = (first + int64_t{1}) * block; k <= last; k += run, to += stride) {
      if (k == block_end) ++column, block_end += block;
      hn::Store(*column, kFloats, to);
    }
  }
  for (; k < end; k += run, to += stride) hn::Store(hn::Set(kFloats, 1), kFloats, to);
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
