// Chooses a kernel, and holds the one for CPUs that have no fused multiply-add.
#include <cmath>

#include "cpu/gemm/gemm.hpp"

namespace moe_router::gemm {

MOER_DECLARE_PER_ISA(extern const Kernel kKernel)

namespace {

template <class WeightAt>
void multiply_with_libm(const Block& block, const WeightAt& weight_at) {
  for (int64_t row = 0; row < block.m; ++row) {
    for (int64_t n = block.first_n; n < block.end_n; ++n) {
      float total = 0;
      for (int64_t first = 0; first < block.k; first += kChunk) {
        const int64_t end = std::min(first + kChunk, block.k);
        float sum = 0;
        for (int64_t k = first; k < end; ++k) {
          sum = std::fma(block.a.number(row, k), weight_at(n, k), sum);
        }
        total += sum;
      }
      block.c[row * block.c_stride + n] = total;
    }
  }
}

constexpr Kernel kLibmKernel{
    .lanes = 1,
    .tile_rows = 1,
    .fuses = true,
    .multiply_packed =
        [](const Panels& weight, const Block& block) {
          const kit::View elements{weight.data, 0, weight.dtype};
          multiply_with_libm(block, [&](int64_t n, int64_t k) {
            return elements.number(0, weight.index_of(n, k));
          });
        },
    .multiply_in_place =
        [](const Weight& weight, const Block& block, bool /*dot_products*/) {
          multiply_with_libm(block, [&](int64_t n, int64_t k) { return weight.number(n, k); });
        },
    .multiply_streamed = nullptr,
    .pack_bf16 = nullptr};

}  // namespace

const Kernel& kernel_of(simd::Isa isa) { return *MOER_FOR_ISA(isa, kKernel); }

const Kernel& choose_kernel(int64_t n, simd::Isa isa, bool exact) {
  const Kernel& widest = kernel_of(isa);
  if (exact && !widest.fuses) return kLibmKernel;
  // Up to eight outputs take AVX2: padding them to 16 lanes would double the work.
  const bool half_empty = isa == simd::Isa::kAvx512 && 2 * n <= widest.lanes;
  return half_empty ? choose_kernel(n, simd::Isa::kAvx2, exact) : widest;
}

}  // namespace moe_router::gemm
