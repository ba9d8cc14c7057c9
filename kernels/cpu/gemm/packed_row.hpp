// GEMV with a packed weight. Each panel is read from end to end.
#pragma once

#include "cpu/gemm/stage.hpp"
#include "cpu/gemm/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

// Prefetch distance for 16-bit weights: their widening fills the reorder buffer, so few loads are
// in flight. Measured: half and twice this are a little slower.
constexpr int kRowPrefetchBytes = 1024;

// A wide panel comes from memory, which gives one stream a quarter more than it gives two.
template <class B, int kVectors>
constexpr bool kIsOneStream = sizeof(B) == 2 && kVectors == kMaxPanelWidth / kLanes;

// Adds kChunks neighbouring chunks of `depth` inputs each to kVectors vectors of C.
template <int kChunks, int kVectors, class B>
HWY_NOINLINE void multiply_chunks(const float* a, int64_t depth, const std::byte* pair,
                                  int64_t width, float* c) {
  constexpr int kPairBytes = 2 * kVectors * kLanes * sizeof(B);
  const int64_t chunk_bytes = bytes_of<B>(kChunk * width);
  Floats sums[kChunks][kVectors];
  clear(sums);
  MOER_NO_UNROLL for (const float* end = a + depth; a != end;
                      a += 2, pair += bytes_of<B>(2 * width)) {
    MOER_UNROLL for (int second = 0; second < 2; ++second) {
      MOER_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Floats value = hn::Set(kFloats, a[chunk * kChunk + second]);
        MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats weights = load_weights<B>(pair + chunk * chunk_bytes, width, second, v);
          pin(sums[chunk][v] = hn::MulAdd(value, weights, sums[chunk][v]));
        }
      }
    }
    if constexpr (kIsOneStream<B, kVectors>) {
      if (reinterpret_cast<uintptr_t>(pair) % kPageBytes < kPairBytes) {
        __builtin_prefetch(pair + kPageLead, 0, 2);
      }
      MOER_UNROLL for (int byte = 0; byte < kPairBytes; byte += kCacheLine) {
        __builtin_prefetch(pair + kLeadBytes + byte);
      }
    } else if constexpr (sizeof(B) == 2 && kPairBytes >= kCacheLine) {
      MOER_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        MOER_UNROLL for (int byte = 0; byte < kPairBytes; byte += kCacheLine) {
          __builtin_prefetch(pair + chunk * chunk_bytes + kRowPrefetchBytes + byte);
        }
      }
    }
  }
  MOER_UNROLL for (const auto& chunk : sums) {
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) add_to(c + v * kLanes, chunk[v]);
  }
}

// With too few outputs to hide the multiply-add's latency, several chunks are summed at once.
template <class B, int kVectors = kMaxVectors>
void multiply_panel(const float* a, int64_t depth, const std::byte* panel, int64_t width, float* c,
                    int64_t vectors) {
  constexpr int kChunks = kIsOneStream<B, kVectors> ? 1 : kChains / kVectors;
  for (; vectors >= kVectors; vectors -= kVectors) {
    int64_t k = 0;
    for (; k + kChunks * kChunk <= depth; k += kChunks * kChunk) {
      multiply_chunks<kChunks, kVectors, B>(a + k, kChunk, panel + bytes_of<B>(k * width), width,
                                            c);
    }
    for (; k < depth; k += kChunk) {
      multiply_chunks<1, kVectors, B>(a + k, std::min<int64_t>(kChunk, depth - k),
                                      panel + bytes_of<B>(k * width), width, c);
    }
    panel += kVectors * kLanes * kLaneBytes<B>;
    c += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) multiply_panel<B, kVectors / 2>(a, depth, panel, width, c, vectors);
}

template <class B>
void multiply_packed_row(const Panels& weight, Block block, int64_t row) {
  block.a = block.a.from_row(row);
  block.m = 1;
  auto* staged = reinterpret_cast<float*>(block.scratch);
  const int64_t depth = stage(block, 0, block.k, staged);
  for (int64_t n = block.first_n; n < block.end_n; n += kMaxPanelWidth) {
    multiply_panel<B>(staged, depth, weight.panel_of(n), weight.width,
                      block.c + row * block.c_stride + n,
                      divide_up(std::min(weight.width, block.end_n - n), kLanes));
  }
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
