// The host's side of the gate: its weights, its workspace and the GEMM's launch.
#pragma once

#include <memory>

#include "gpu/gate/decode_gemm.hpp"
#include "gpu/gate/gemm.hpp"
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

// Our own GEMM with one weight, whose data is not read until `multiply`.
class ExactGemm {
 public:
  // The workspace holds up to `max_sums` floats, and at least one token's logits.
  explicit ExactGemm(const Matrix& weight, int64_t max_sums = 4 << 20)
      : weight_(weight), max_sums_(max_sums) {}

  // A larger batch takes several GEMMs.
  [[nodiscard]] int64_t tokens_at_once() const { return max_sums_ / token_stride(); }

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens) const {
    const int64_t sums = std::min(max_tokens, tokens_at_once()) * token_stride() * chains();
    return {sizeof(float) * std::min(sums, max_sums_), 256};
  }

  // Leaves the result's columns and bias for the caller to set.
  template <QueueLike Queue>
  GateSums multiply(const Queue& queue, const Matrix& hidden, void* workspace) const {
    // A block for each chain, for as long as the workspace holds their sums.
    const int64_t part_stride = hidden.rows * token_stride();
    const int parts = part_stride * chains() <= max_sums_ ? chains() : 1;
    const GemmOperand states = operand(hidden);
    const GemmOperand weight = operand(weight_);
    const auto launch = [&]<class Kernel>(Kernel) {
      const GemmJob job{states,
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
    if (decodes && hidden.rows <= FewTokensDecodeGemm::kTokens) {
      launch(FewTokensDecodeGemm{});
    } else if (decodes && hidden.rows < ManyTokensGemm::kTokens) {
      launch(SomeTokensDecodeGemm{});
    } else if (hidden.rows <= FewTokensGemm::kTokens) {
      launch(FewTokensGemm{});
    } else if (hidden.rows < ManyTokensGemm::kTokens) {
      launch(SomeTokensGemm{});
    } else {
      launch(ManyTokensGemm{});
    }
    return {{workspace, token_stride(), MOER_F32}, static_cast<int32_t>(part_stride), parts, 0, {}};
  }

 private:
  static GemmOperand operand(const Matrix& matrix) {
    return {matrix, matrix.has_vector_rows() && matrix.columns % kLoadColumns == 0};
  }

  static bool is_aligned_bf16(const GemmOperand& operand) {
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
