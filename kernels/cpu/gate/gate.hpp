// Gates on a CPU. A gate is a GEMM: A is the hidden states, N the experts, and C the logits.
#pragma once

#include <vector>

#include "cpu/gemm/gemm.hpp"
#include "moe_router/kit/batch.hpp"

namespace moe_router::cpu_gate {

using gemm::Block;
using gemm::Kernel;
using gemm::kMaxPanelWidth;
using kit::divide_up;
using kit::round_up;

// A block that covers only some of the experts has at most this many rows.
constexpr int64_t kMaxSplitRows = 64;

// A backend with a matrix library derives from one of the two gates below.
class Gate {
 public:
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  virtual ~Gate() = default;

  [[nodiscard]] int64_t experts() const { return experts_; }
  [[nodiscard]] int64_t padded_experts() const { return round_up(experts_, kernel_.lanes); }
  [[nodiscard]] int64_t hidden_size() const { return hidden_size_; }

  // A block is quickest at a multiple of `unit` rows, and has at most `most`, itself a multiple.
  struct BlockRows {
    int64_t unit, most;
  };
  [[nodiscard]] virtual BlockRows block_rows() const = 0;
  // Bytes that serve any block of up to `rows` rows; a multiple of a cache line.
  [[nodiscard]] virtual int64_t scratch_size(int64_t rows) const = 0;

  // Writes the block's logits, bias included.
  void project(const Block& block) const noexcept;

 protected:
  Gate(const moer_tensor& weight, const Kernel& kernel)
      : kernel_(kernel), experts_(weight.shape[0]), hidden_size_(weight.shape[1]) {}

  virtual void multiply(const Block& block) const noexcept = 0;

  const Kernel& kernel_;
  kit::View bias_;

 private:
  int64_t experts_, hidden_size_;
};

// It owns a packed copy of the weight.
class PreparedGate : public Gate {
 public:
  PreparedGate(const moer_gate_args& args, const Kernel& kernel, bool dot_products = false);

  void refresh(const moer_gate_args& args);
  [[nodiscard]] BlockRows block_rows() const override;
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 protected:
  void multiply(const Block& block) const noexcept override;
  [[nodiscard]] const gemm::Panels& panels() const { return weight_.panels(); }

 private:
  void copy_bias(const moer_tensor* bias);

  gemm::PackedWeight weight_;
  std::vector<float> bias_values_;
};

// It borrows the caller's tensors for one call.
class InPlaceGate : public Gate {
 public:
  InPlaceGate(const moer_tensor& weight, const moer_tensor* bias, const Kernel& kernel,
              bool dot_products = false);

  [[nodiscard]] BlockRows block_rows() const override;
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 protected:
  void multiply(const Block& block) const noexcept override;

  gemm::Weight weight_;
  bool dot_products_;
};

}  // namespace moe_router::cpu_gate
