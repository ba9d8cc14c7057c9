// A copy of a weight in the layout that both our kernel and oneDNN's read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "moe_router/kit/sizes.hpp"
#include "moe_router/types.h"

namespace moe_router::gemm {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMaxPanelWidth = 64;
constexpr int64_t kDepthMultiple = 32;  // one AMX tile of bf16

using kit::divide_up;
using kit::round_up;

// A bf16 number between 0 and this one, 2^-56, is tiny. Without one, every product is a multiple of
// 2^-126, so no sum is subnormal, and dot products give the bits of multiply-adds.
constexpr uint16_t kTinyBf16 = (127 - 56) << 7;

// The weight is cut into panels of `width` outputs, and each panel is transposed, so that a vector
// lane is an output. bf16 keeps two neighbouring inputs in each 32-bit lane, as AMX wants them.
//
//   the caller's [output][input]     f32 and f16 panel     bf16 panel
//
//     a0 a1 a2 a3 ..                    a0 b0 c0 ..           a0 a1  b0 b1  c0 c1 ..
//     b0 b1 b2 b3 ..          ->        a1 b1 c1 ..           a2 a3  b2 b3  c2 c3 ..
//     c0 c1 c2 c3 ..                    a2 b2 c2 ..           ..
//     ..                                ..
//
// Whatever lies past the last output or the last input is zero.
struct Panels {
  std::byte* data;
  moer_dtype dtype;
  int64_t n, k;
  int64_t padded_n;  // a whole number of vectors
  int64_t depth;     // K, padded
  int64_t width;     // outputs in a panel
  int64_t count;
  int64_t bytes_each;
  bool is_swapped;  // for dot products, each pair of bf16 is traded; oneDNN can't read that
  bool holds_tiny;  // known only if it is swapped

  [[nodiscard]] const std::byte* panel_of(int64_t output) const {
    return data + output / kMaxPanelWidth * bytes_each;
  }

  // Where an element lies, counted from `data`, unless it is swapped.
  [[nodiscard]] int64_t index_of(int64_t output, int64_t input) const {
    const int64_t second = dtype == MOER_BF16 ? input % 2 : 0;
    const int64_t lane = output % kMaxPanelWidth * (dtype == MOER_BF16 ? 2 : 1);
    return (output / kMaxPanelWidth * depth + input - second) * width + lane + second;
  }
};

class PackedWeight {
 public:
  // `lanes` divides kMaxPanelWidth. Only AVX-512's kernel has dot products.
  PackedWeight(const moer_tensor& weight, int64_t lanes, bool for_dot_products);
  PackedWeight(PackedWeight&&) = default;  // a copy's panels would point into the original

  // Takes new values for the same shape and type.
  void fill(const moer_tensor& weight);
  [[nodiscard]] const Panels& panels() const { return panels_; }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };

  Panels panels_{};
  std::vector<Line> memory_;
};

}  // namespace moe_router::gemm
