// permute and combine, compiled once per instruction set. A vector holds neighbouring columns:
//
//   expert_outputs, row slot_rows[t, 0]   | tile | tile | ... | x weights[t, 0]
//                   row slot_rows[t, 1]   | tile | tile | ... | x weights[t, 1]   summed downwards,
//                   ...                                                           in registers
//   output, row t                         | tile | tile | ... |
#include "cpu/dispatch/kernel.hpp"

#include <hwy/cache_control.h>

#include <algorithm>

#include "cpu/lanes.hpp"
#include "moe_router/kit/float_mode.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::cpu_dispatch::MOER_ISA {
namespace {

using namespace simd::MOER_ISA;

constexpr int64_t kCacheLine = 64;
constexpr int kTileVectors = 8;

const char* bytes_of_row(const kit::View& matrix, int64_t row) {
  return static_cast<const char*>(matrix.vector_at(row).data);
}

// Whole cache lines bypass the cache. `next` is the row that will be read after this one.
void stream_row(char* to, const char* from, const char* next, int64_t bytes) {
  int64_t done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    __builtin_prefetch(next + done, 0, 2);
    for (int64_t at = done; at < done + kCacheLine; at += kLanes * sizeof(int32_t)) {
      hn::Stream(load_words(from + at), kInts, reinterpret_cast<int32_t*>(to + at));
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
}

void permute(const kit::PermuteBatch& batch, int64_t first, int64_t end, bool past_cache) {
  const int64_t bytes = batch.columns * kit::size_of(batch.rows.dtype);
  for (int64_t row = first; row < end; ++row) {
    auto* to = static_cast<char*>(batch.rows.vector_at(row).data);
    const int32_t token = batch.token_of(row);
    if (token < 0) {
      std::memset(to, 0, bytes);
    } else if (past_cache) {
      const int32_t next = std::max(batch.token_of(std::min(row + 1, end - 1)), 0);
      stream_row(to, bytes_of_row(batch.hidden_states, token),
                 bytes_of_row(batch.hidden_states, next), bytes);
    } else {
      std::memcpy(to, bytes_of_row(batch.hidden_states, token), bytes);
    }
  }
  if (past_cache) hwy::FlushStream();
}

// One token's slots, and the next token's, whose rows are fetched meanwhile.
struct Token {
  const kit::CombineBatch& batch;
  kit::CombineBatch::Live live;
  int64_t index;
  const int32_t* rows;
  const int32_t* next_rows;
};

template <int kVectors, class Element>
MOER_INLINE void combine_tile(const Token& token, int64_t column) {
  const kit::CombineBatch& batch = token.batch;
  Floats sums[kVectors];
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  for (int64_t slot = 0; slot < batch.width; ++slot) {
    if (token.live.holds(token.next_rows[slot])) {
      const Element* next = batch.expert_outputs.row<Element>(token.next_rows[slot]) + column;
      for (int i = 0; i < kVectors * kLanes; i += kCacheLine / sizeof(Element)) {
        __builtin_prefetch(next + i, 0, 2);
      }
    }
    if (!token.live.holds(token.rows[slot])) continue;
    const Element* from = batch.expert_outputs.row<Element>(token.rows[slot]) + column;
    const Floats weight = hn::Set(kFloats, batch.weights.number(token.index, slot));
    for (int i = 0; i < kVectors; ++i) {
      sums[i] = VectorLanes::fma(weight, load_floats(from + i * kLanes), sums[i]);
    }
  }
  Element* to = batch.output.row<Element>(token.index) + column;
  for (int i = 0; i < kVectors; ++i) store_floats(sums[i], to + i * kLanes);
}

void combine_column(const Token& token, int64_t column) {
  const kit::CombineBatch& batch = token.batch;
  float sum = 0;
  for (int64_t slot = 0; slot < batch.width; ++slot) {
    if (!token.live.holds(token.rows[slot])) continue;
    sum = std::fma(batch.weights.number(token.index, slot),
                   batch.expert_outputs.number(token.rows[slot], column), sum);
  }
  batch.store(token.index, column, sum);
}

template <class Element>
void combine_tokens(const kit::CombineBatch& batch, int64_t first, int64_t end) {
  const kit::CombineBatch::Live live = batch.live_rows();
  const auto rows_of = [&](int64_t index) {
    return batch.width > 0 ? batch.slot_rows.row<int32_t>(index) : nullptr;
  };
  for (int64_t index = first; index < end; ++index) {
    const Token token{batch, live, index, rows_of(index), rows_of(std::min(index + 1, end - 1))};
    int64_t column = 0;
    for (; column + kTileVectors * kLanes <= batch.columns; column += kTileVectors * kLanes) {
      combine_tile<kTileVectors, Element>(token, column);
    }
    for (; column + kLanes <= batch.columns; column += kLanes)
      combine_tile<1, Element>(token, column);
    for (; column < batch.columns; ++column) combine_column(token, column);
  }
}

void combine(const kit::CombineBatch& batch, int64_t first, int64_t end) {
  const kit::StandardFloatMode float_mode;
  with_element(batch.output.dtype, [&]<class Element>(const Element*)
                                       HWY_ATTR { combine_tokens<Element>(batch, first, end); });
}

}  // namespace

extern const Kernel kKernel{permute, combine};

}  // namespace moe_router::cpu_dispatch::MOER_ISA
HWY_AFTER_NAMESPACE();
