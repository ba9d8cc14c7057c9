// The product of hidden states and a packed weight (packed_weight.hpp draws it).
//
// Every logit is summed in one order. Columns go in chunks of kChunk; a chunk is one chain of
// multiply-adds from zero, and the chunks' sums are added first to last. A vector lane is an
// expert, so nothing is summed across lanes, and the order depends on neither tile shape nor vector
// width.
#include "cpu/gate/kernel.hpp"

#include <algorithm>

#include "cpu/lanes.hpp"

#define MOER_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_gate::MOER_ISA {
namespace {

using namespace simd::MOER_ISA;

// The square root of the longest row, which makes the worst rounding error least.
constexpr int kChunk = 256;

// Two vectors of sums per row fill three quarters of the registers.
constexpr int kTileRows = kLanes == 16 || HWY_ARCH_ARM_A64 ? 12 : 6;

// Independent sums that keep two multiply-add units with a latency of four busy.
constexpr int kChains = 8;
constexpr int kMaxVectors = std::min<int>(kChains, kMaxPanelWidth / kLanes);

// Prefetch distance for a single row of 16-bit weights: their widening fills the reorder buffer, so
// few loads are in flight. Measured: half and twice this are a little slower.
constexpr int kRowPrefetchBytes = 1024;

// A tile's inputs. Hidden states are widened to f32 into `staged`, in lines of one chunk each.
template <class Element>
struct Operands {
  const float* staged;
  int64_t columns;        // in a line; even
  const Element* weight;  // at the first column and the first expert
  int64_t width;
  float* logits;
  int64_t stride;
  // A tile of several rows reads its panel with a stride, which defeats the hardware prefetcher.
  // So it prefetches its share of the next panel's chunk.
  const std::byte* upcoming;
  bool prefetches;  // only the first tile of rows does: the others find the chunk in cache

  void skip_experts(int64_t experts) {
    weight += std::is_same_v<Element, Bf16> ? 2 * experts : experts;
    logits += experts;
    upcoming += experts * kChunk * sizeof(Element);
  }
};

// One vector of weights from the first or second of two neighbouring columns.
template <class Element>
MOER_INLINE Floats load_weights(const Element* pair, int64_t width, int second, int vector) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    const Ints both = hn::Load(kInts, reinterpret_cast<const int32_t*>(pair) + vector * kLanes);
    return hn::BitCast(kFloats,
                       second ? hn::And(both, hn::Set(kInts, -0x10000)) : hn::ShiftLeft<16>(both));
  } else {
    return load_floats(pair + second * width + vector * kLanes);
  }
}

template <int kBytes, int kLocality>
MOER_INLINE void prefetch(const void* from) {
  MOER_UNROLL for (int byte = 0; byte < kBytes; byte += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(from) + byte, 0, kLocality);
  }
}

// A compiler barrier that pins a vector to a register here. Without it GCC reorders a tile until it
// spills, reloads the weights for each row, and copies sums between registers.
MOER_INLINE void pin([[maybe_unused]] Floats& vector) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+v"(vector.raw));
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR
  asm volatile("" : "+w"(vector.raw));
#endif
}

// Adds to the logits of kVectors vectors of experts. The lines are one chunk of several rows, or,
// with kOneRow, neighbouring chunks of one row.
template <int kLines, int kVectors, bool kOneRow, class Element>
HWY_NOINLINE void multiply_tile(const Operands<Element>& in) {
  Floats sums[kLines][kVectors];
  MOER_UNROLL for (auto& line : sums) {
    MOER_UNROLL for (Floats& sum : line) sum = hn::Zero(kFloats);
  }
  constexpr int kPairBytes = 2 * kVectors * kLanes * sizeof(Element);
  const Element* pair = in.weight;
  const std::byte* upcoming = in.upcoming;
  const int64_t upcoming_step = in.prefetches ? kPairBytes : 0;
  for (const float* hidden = in.staged; hidden != in.staged + in.columns; hidden += 2) {
    MOER_UNROLL for (int second = 0; second < 2; ++second) {
      // Forces a second load of each bf16 pair: no register is free to keep it.
      if constexpr (!kOneRow && kLines > 2) asm("" : "+r"(pair));
      Floats weights[kVectors];
      MOER_UNROLL for (int line = 0; line < kLines; ++line) {
        Floats value = hn::Set(kFloats, hidden[line * kChunk + second]);
        MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
          if (kOneRow || line == 0) {
            weights[v] = load_weights(pair + line * kChunk * in.width, in.width, second, v);
            if constexpr (!kOneRow) pin(weights[v]);
          }
          sums[line][v] = hn::MulAdd(value, weights[v], sums[line][v]);
          pin(sums[line][v]);
          if (line + 1 == kLines && (!kOneRow || sizeof(Element) == 2)) pin(weights[v]);
        }
        pin(value);
      }
    }
    if constexpr (!kOneRow) {
      prefetch<kPairBytes, 2>(upcoming);
      upcoming += upcoming_step;
    } else if constexpr (sizeof(Element) == 2 && kPairBytes >= kCacheLine) {
      MOER_UNROLL for (int line = 0; line < kLines; ++line) {
        prefetch<kPairBytes, 3>(pair + line * kChunk * in.width + kRowPrefetchBytes / 2);
      }
    }
    pair += 2 * in.width;
  }
  float* logits = in.logits;
  const int64_t stride = kOneRow ? 0 : in.stride;
  MOER_UNROLL for (int line = 0; line < kLines; ++line, logits += stride) {
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = logits + v * kLanes;
      hn::StoreU(hn::Add(hn::LoadU(kFloats, to), sums[line][v]), kFloats, to);
    }
  }
}

// One chunk of kRows rows, in the widest tiles that fit.
template <int kRows, int kVectors = std::clamp(kChains / kRows, 2, kMaxVectors), class Element>
void multiply_rows(Operands<Element> in, int64_t vectors) {
  for (; vectors >= kVectors; vectors -= kVectors, in.skip_experts(kVectors * kLanes)) {
    multiply_tile<kRows, kVectors, false>(in);
  }
  if constexpr (kVectors > 1) multiply_rows<kRows, kVectors / 2>(in, vectors);
}

// `columns` of one row. With too few experts to hide the multiply-add's latency, several chunks
// are summed at once.
template <int kVectors = kMaxVectors, class Element>
void multiply_row(Operands<Element> in, int64_t vectors, int64_t columns) {
  constexpr int kLines = kChains / kVectors;
  for (; vectors >= kVectors; vectors -= kVectors, in.skip_experts(kVectors * kLanes)) {
    Operands<Element> part = in;
    for (int64_t left = columns; left > 0;) {
      const bool several = left >= kLines * kChunk;
      part.columns = std::min<int64_t>(left, kChunk);
      several ? multiply_tile<kLines, kVectors, true>(part)
              : multiply_tile<1, kVectors, true>(part);
      const int64_t done = several ? kLines * kChunk : part.columns;
      left -= done;
      part.staged += done;
      part.weight += done * in.width;
    }
  }
  if constexpr (kVectors > 1) multiply_row<kVectors / 2>(in, vectors, columns);
}

// Widens `count` columns of each row into a line of `staged`, with a zero after an odd count.
HWY_NOINLINE void stage(const kit::View& hidden, int64_t first_row, int64_t rows, int64_t first,
                        int64_t count, float* staged) {
  with_element(hidden.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    for (int64_t row = first_row; row < first_row + rows; ++row, staged += kChunk) {
      const Element* from = hidden.row<const Element>(row) + first;
      int64_t column = 0;
      for (; column + kLanes <= count; column += kLanes) {
        hn::Store(load_floats(from + column), kFloats, staged + column);
      }
      for (; column < count; ++column) staged[column] = hidden.number(row, first + column);
      if (count % 2 != 0) staged[count] = 0.0F;
    }
  });
}

template <class Element>
class Product {
 public:
  Product(const Panels& weight, const Block& block) : weight_(weight), block_(block) {}

  void run() {
    for (int64_t row = 0; row < block_.rows; ++row) {
      const int64_t first = block_.first_panel * weight_.width;
      const int64_t end = std::min(block_.end_panel * weight_.width, weight_.padded_experts);
      std::fill_n(block_.logits + row * weight_.padded_experts + first, end - first, 0.0F);
    }
    if (block_.rows == 1 || block_.rows * weight_.width < kChains / 2 * kLanes) {
      for (int64_t row = 0; row < block_.rows; ++row) one_row(row);
      return;
    }
    // Each chunk of the weight serves every row while it is in the second-level cache.
    for (int64_t first = 0; first < weight_.hidden_size; first += kChunk) {
      one_chunk<kTileRows>(0, first);
    }
  }

 private:
  void one_row(int64_t row) {
    for (int64_t first = 0; first < weight_.hidden_size; first += kChains * kChunk) {
      const int64_t columns = stage_columns(row, 1, first, kChains * kChunk);
      for (int64_t panel = block_.first_panel; panel < block_.end_panel; ++panel) {
        multiply_row(operands(row, panel, first, columns), vectors_in(panel), columns);
      }
    }
  }

  // The rows from `row` on, in the tallest tiles that fit.
  template <int kRows>
  void one_chunk(int64_t row, int64_t first) {
    for (; row + kRows <= block_.rows; row += kRows) {
      const int64_t columns = stage_columns(row, kRows, first, kChunk);
      for (int64_t panel = block_.first_panel; panel < block_.end_panel; ++panel) {
        const Operands<Element> in = operands(row, panel, first, columns);
        if constexpr (kRows == 1) {
          multiply_row(in, vectors_in(panel), columns);
        } else {
          multiply_rows<kRows>(in, vectors_in(panel));
        }
      }
    }
    if constexpr (kRows > 1) one_chunk<kRows % 3 == 0 ? kRows / 3 * 2 : kRows / 2>(row, first);
  }

  int64_t stage_columns(int64_t row, int64_t rows, int64_t first, int64_t most) {
    const int64_t count = std::min(most, weight_.hidden_size - first);
    stage(block_.hidden, row, rows, first, count, staged_);
    return round_up(count, 2);
  }

  [[nodiscard]] int64_t vectors_in(int64_t panel) const {
    return std::min(weight_.width, weight_.padded_experts - panel * weight_.width) / kLanes;
  }

  [[nodiscard]] Operands<Element> operands(int64_t row, int64_t panel, int64_t first,
                                           int64_t columns) const {
    const bool last = panel + 1 == block_.end_panel;
    return {staged_,
            columns,
            reinterpret_cast<const Element*>(weights_at(panel, first)),
            weight_.width,
            block_.logits + row * weight_.padded_experts + panel * weight_.width,
            weight_.padded_experts,
            last ? weights_at(block_.first_panel, first + kChunk) : weights_at(panel + 1, first),
            row == 0};
  }

  [[nodiscard]] const std::byte* weights_at(int64_t panel, int64_t column) const {
    return weight_.data + panel * weight_.bytes_each + column * weight_.width * sizeof(Element);
  }

  const Panels& weight_;
  const Block& block_;
  alignas(kCacheLine) float staged_[std::max(kTileRows, kChains) * kChunk];
};

void multiply(const Panels& weight, const Block& block) {
  with_element(weight.dtype, [&]<class Element>(const Element*)
                                 HWY_ATTR { Product<Element>(weight, block).run(); });
}

}  // namespace

extern const Kernel kKernel{kLanes, kTileRows, multiply};

}  // namespace moe_router::cpu_gate::MOER_ISA
HWY_AFTER_NAMESPACE();
