#include "cpu/gate/gate.hpp"

#include "moe_router/kit/float_mode.hpp"

namespace moe_router::cpu_gate {
namespace {

// Enough rows to amortize reading the weight, and few enough that their logits stay in L2.
constexpr int64_t kBlockRows = 96;

void add_bias(const kit::View& bias, const Block& block) {
  for (int64_t first = block.first_n; first < block.end_n; first += kMaxPanelWidth) {
    const int64_t count = std::min(kMaxPanelWidth, block.end_n - first);
    float widened[kMaxPanelWidth];
    for (int64_t i = 0; i < count; ++i) widened[i] = bias.number(first + i);
    for (int64_t row = 0; row < block.m; ++row) {
      float* logits = block.c + row * block.c_stride + first;
      for (int64_t i = 0; i < count; ++i) logits[i] += widened[i];
    }
  }
}

}  // namespace

void Gate::project(const Block& block) const noexcept {
  const kit::StandardFloatMode float_mode;
  multiply(block);
  if (bias_) add_bias(bias_, block);
}

PreparedGate::PreparedGate(const moer_gate_args& args, const Kernel& kernel, bool dot_products)
    : Gate(*args.gate_weight, kernel), weight_(*args.gate_weight, kernel.lanes, dot_products) {
  copy_bias(args.gate_bias);
}

void PreparedGate::refresh(const moer_gate_args& args) {
  copy_bias(args.gate_bias);
  weight_.fill(*args.gate_weight);
}

void PreparedGate::copy_bias(const moer_tensor* bias) {
  const kit::View from = kit::view_of(bias);
  bias_values_.resize(from ? experts() : 0);
  for (int64_t i = 0; i < std::ssize(bias_values_); ++i) bias_values_[i] = from.number(i);
  bias_ = from ? kit::View{bias_values_.data(), 1, MOER_F32} : kit::View{};
}

Gate::BlockRows PreparedGate::block_rows() const { return {kernel_.tile_rows, kBlockRows}; }

int64_t PreparedGate::scratch_size(int64_t rows) const {
  return gemm::scratch_size(rows, hidden_size(), /*in_place=*/false);
}

void PreparedGate::multiply(const Block& block) const noexcept {
  kernel_.multiply_packed(panels(), block);
}

InPlaceGate::InPlaceGate(const moer_tensor& weight, const moer_tensor* bias, const Kernel& kernel,
                         bool dot_products)
    : Gate(weight, kernel),
      weight_(gemm::weight_of(kit::view_of(&weight), experts(), hidden_size())),
      dot_products_(dot_products) {
  bias_ = kit::view_of(bias);
}

// Each block transposes the whole weight, so there are fewer.
Gate::BlockRows InPlaceGate::block_rows() const { return {kernel_.tile_rows, 2 * kBlockRows}; }

int64_t InPlaceGate::scratch_size(int64_t rows) const {
  return gemm::scratch_size(rows, hidden_size(), /*in_place=*/true);
}

void InPlaceGate::multiply(const Block& block) const noexcept {
  kernel_.multiply_in_place(weight_, block, dot_products_);
}

}  // namespace moe_router::cpu_gate
