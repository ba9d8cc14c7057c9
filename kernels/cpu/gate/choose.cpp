// Chooses a gate's kernel, and holds the one for CPUs that have no fused multiply-add.
#include <cmath>

#include "cpu/gate/kernel.hpp"

namespace moe_router::cpu_gate {

MOER_DECLARE_PER_ISA(extern const Kernel kKernel)

namespace {

template <class WeightAt>
void multiply_with_libm(const Block& block, const WeightAt& weight_at) {
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t expert = block.first_expert; expert < block.end_expert; ++expert) {
      float total = 0;
      for (int64_t first = 0; first < block.hidden_size; first += kChunk) {
        const int64_t end = std::min(first + kChunk, block.hidden_size);
        float sum = 0;
        for (int64_t column = first; column < end; ++column) {
          sum = std::fma(block.hidden.number(row, column), weight_at(expert, column), sum);
        }
        total += sum;
      }
      block.logits[row * block.stride + expert] = total;
    }
  }
}

constexpr Kernel kLibmKernel{.lanes = 1,
                             .tile_rows = 1,
                             .fuses = true,
                             .multiply_packed =
                                 [](const Panels& weight, const Block& block) {
                                   const kit::View elements{weight.data, 0, weight.dtype};
                                   multiply_with_libm(block, [&](int64_t expert, int64_t column) {
                                     return elements.number(0, weight.index_of(expert, column));
                                   });
                                 },
                             .multiply_in_place =
                                 [](const kit::View& weight, const Block& block) {
                                   multiply_with_libm(block, [&](int64_t expert, int64_t column) {
                                     return weight.number(expert, column);
                                   });
                                 },
                             .pack_bf16 = nullptr};

}  // namespace

const Kernel& choose_kernel(int64_t experts, simd::Isa isa, bool exact) {
  const Kernel& widest = *MOER_FOR_ISA(isa, kKernel);
  if (exact && !widest.fuses) return kLibmKernel;
  // Up to eight experts take AVX2: padding them to 16 lanes would double the work.
  const bool half_empty = isa == simd::Isa::kAvx512 && 2 * experts <= widest.lanes;
  return half_empty ? choose_kernel(experts, simd::Isa::kAvx2, exact) : widest;
}

}  // namespace moe_router::cpu_gate
