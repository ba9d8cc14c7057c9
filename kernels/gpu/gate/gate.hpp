// The host's side of the gate: its weights, its workspace and the product's launch.
#pragma once

#include <memory>

#include "gpu/gate/decode_product.hpp"
#include "gpu/gate/product.hpp"
#include "gpu/gate/repack.hpp"
#include "gpu/gate/sums.hpp"
#include "moe_router/kit/backend.hpp"

namespace moe_router::simt {

constexpr kit::Served kGateServes{
    MOER_USE_HIDDEN_STATES | MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS,
    MOER_SETTINGS_1_0 | MOER_SETTING_EXACT_GATE};

// Rows of this many elements start on a vector's boundary.
inline int64_t padded(int64_t count) { return kit::round_up(count, kLoadColumns); }

// Copies of the weight, in its own type, and of the bias. Both sides of the weight are padded.
class PreparedGate {
 public:
  // allocate(bytes) gives a std::shared_ptr to device memory. refresh fills it.
  template <class Allocate>
  PreparedGate(const moer_gate_args& args, Allocate allocate) {
    const moer_dtype dtype = args.gate_weight->dtype;
    const int64_t rows = padded(args.gate_weight->shape[0]);
    const int64_t columns = padded(args.gate_weight->shape[1]);
    weight_memory_ = allocate(rows * columns * kit::size_of(dtype));
    if (args.gate_bias != nullptr) bias_memory_ = allocate(rows * sizeof(float));
    weight_ = {{weight_memory_.get(), columns, dtype}, rows, columns};
  }

  template <QueueLike Queue>
  void refresh(const Queue& queue, const moer_gate_args& args) const {
    repack(queue, matrix_of(*args.gate_weight), weight_);
    if (bias_memory_) repack(queue, matrix_of(*args.gate_bias), {bias(), weight_.rows, 1});
  }

  [[nodiscard]] const Matrix& weight() const { return weight_; }
  [[nodiscard]] kit::View bias() const { return {bias_memory_.get(), 1, MOER_F32}; }

 private:
  std::shared_ptr<void> weight_memory_, bias_memory_;
  Matrix weight_;
};

// Our own product with one weight, whose data is not read until `multiply`.
class ExactProduct {
 public:
  // The workspace holds up to `max_sums` floats, and at least one token's logits.
  explicit ExactProduct(const Matrix& weight, int64_t max_sums = 4 << 20)
      : weight_(weight), max_sums_(max_sums) {}

  // A larger batch takes several products.
  [[nodiscard]] int64_t max_rows() const { return max_sums_ / token_stride(); }

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens) const {
    const int64_t sums = std::min(max_tokens, max_rows()) * token_stride() * chains();
    return {sizeof(float) * std::min(sums, max_sums_), 256};
  }

  // Leaves the result's columns and bias for the caller to set.
  template <QueueLike Queue>
  GateSums multiply(const Queue& queue, const Matrix& hidden, void* workspace) const {
    // A block for each chain, for as long as the workspace holds their sums.
    const int64_t part_stride = hidden.rows * token_stride();
    const int parts = part_stride * chains() <= max_sums_ ? chains() : 1;
    const ProductOperand states = operand(hidden);
    const ProductOperand weight = operand(weight_);
    const auto launch = [&]<class Kernel>(Kernel) {
      const ProductJob job{states,
                           weight,
                           Divisor::of(kit::divide_up(hidden.rows, Kernel::kTokens)),
                           Divisor::of(kit::divide_up(weight_.rows, Kernel::kExperts)),
                           chains() / parts * kChainLength,
                           static_cast<float*>(workspace),
                           token_stride()};
      const int64_t blocks = int64_t{parts} * job.token_tiles.value * job.expert_tiles.value;
      queue.template launch<Kernel>({blocks, kMaxThreads, Kernel::kSharedWords}, job);
    };
    const bool decodes = parts == chains() && is_aligned_bf16(states) && is_aligned_bf16(weight);
    if (decodes && hidden.rows <= FewTokensDecodeProduct::kTokens) {
      launch(FewTokensDecodeProduct{});
    } else if (decodes && hidden.rows < ManyTokensProduct::kTokens) {
      launch(SomeTokensDecodeProduct{});
    } else if (hidden.rows <= FewTokensProduct::kTokens) {
      launch(FewTokensProduct{});
    } else if (hidden.rows < ManyTokensProduct::kTokens) {
      launch(SomeTokensProduct{});
    } else {
      launch(ManyTokensProduct{});
    }
    return {{workspace, token_stride(), MOER_F32}, static_cast<int32_t>(part_stride), parts, 0, {}};
  }

 private:
  static ProductOperand operand(const Matrix& matrix) {
    return {matrix, matrix.has_vector_rows() && matrix.columns % kLoadColumns == 0};
  }

  static bool is_aligned_bf16(const ProductOperand& operand) {
    return operand.vectorized && operand.matrix.view.dtype == MOER_BF16;
  }

  [[nodiscard]] int64_t token_stride() const { return padded(weight_.rows); }
  [[nodiscard]] int chains() const {
    return static_cast<int>(kit::divide_up(weight_.columns, kChainLength));
  }

  Matrix weight_;
  int64_t max_sums_;
};

}  // namespace moe_router::simt
