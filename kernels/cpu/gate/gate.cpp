#include "cpu/gate/gate.hpp"

#include "moe_router/kit/float_mode.hpp"

namespace moe_router::cpu_gate {

MOER_DECLARE_PER_ISA(extern const Kernel kKernel)

namespace {

// Enough rows to amortize reading the weight, and few enough that their logits stay in L2.
constexpr int64_t kBlockRows = 96;

// Up to eight experts take AVX2: padding them to 16 lanes would double the bytes read.
const Kernel& kernel_for(int64_t experts, simd::Isa isa) {
  const Kernel& widest = *MOER_FOR_ISA(isa, kKernel);
  const bool half_empty = isa == simd::Isa::kAvx512 && 2 * experts <= widest.lanes;
  return half_empty ? kernel_for(experts, simd::Isa::kAvx2) : widest;
}

}  // namespace

Gate::Gate(const moer_gate_args& args, simd::Isa isa, int min_lanes)
    : kernel_(kernel_for(args.gate_weight->shape[0], isa)),
      weight_(*args.gate_weight, args.gate_weight->dtype, std::max(kernel_.lanes, min_lanes)) {
  read_bias(args.gate_bias);
}

void Gate::refresh(const moer_gate_args& args) {
  read_bias(args.gate_bias);
  weight_.fill(*args.gate_weight);
}

void Gate::read_bias(const moer_tensor* bias) {
  const kit::View from = kit::view_of(bias);
  bias_.resize(from ? panels().experts : 0);
  for (int64_t expert = 0; expert < std::ssize(bias_); ++expert)
    bias_[expert] = from.number(expert);
}

Gate::BlockRows Gate::block_rows() const { return {kernel_.tile_rows, kBlockRows}; }

void Gate::multiply(const Block& block, std::byte* /*scratch*/) const noexcept {
  kernel_.multiply(panels(), block);
}

void Gate::project(const Block& block, std::byte* scratch) const noexcept {
  const kit::StandardFloatMode float_mode;
  multiply(block, scratch);
  if (bias_.empty()) return;
  const int64_t first = block.first_panel * panels().width;
  const int64_t end = std::min(block.end_panel * panels().width, panels().experts);
  for (int64_t row = 0; row < block.rows; ++row) {
    float* logits = block.logits + row * panels().padded_experts;
    for (int64_t expert = first; expert < end; ++expert) logits[expert] += bias_[expert];
  }
}

}  // namespace moe_router::cpu_gate
