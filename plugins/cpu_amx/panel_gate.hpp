// A bf16 gate read in place, whose larger blocks go through oneDNN. It is for CPUs without AMX.
//
// A call may bring any shape, and must compile nothing. So the weight is packed a panel at a time:
// one panel of a fixed number of columns, whose products were compiled for the first router.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu_amx/matmul.hpp"

namespace moe_router::cpu_amx {

// The first call compiles them, and they then last as long as the process.
const Matmuls& panel_matmuls(const MatrixUnit& unit);

class PanelGate final : public cpu_gate::InPlaceGate {
 public:
  PanelGate(const moer_tensor& weight, const moer_tensor* bias, const gemm::Kernel& kernel,
            const Matmuls& matmuls)
      : InPlaceGate(weight, bias, kernel), matmuls_(matmuls) {}

  [[nodiscard]] BlockRows block_rows() const override { return {kRowUnit, kMaxRows}; }
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 private:
  void multiply(const gemm::Block& block) const noexcept override;
  // False if the block is left to our own kernel.
  [[nodiscard]] bool multiply_with_onednn(const gemm::Block& block) const;

  const Matmuls& matmuls_;
};

}  // namespace moe_router::cpu_amx
