// A prepared bf16 gate whose larger blocks go through oneDNN.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu_amx/matmul.hpp"

namespace moe_router::cpu_amx {

class PreparedGate final : public cpu_gate::PreparedGate {
 public:
  PreparedGate(const moer_gate_args& args, const gemm::Kernel& kernel, const MatrixUnit& unit);

  [[nodiscard]] BlockRows block_rows() const override { return {kRowUnit, max_rows_}; }
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 private:
  void multiply(const gemm::Block& block) const noexcept override;
  // False if the block is left to our own kernel.
  [[nodiscard]] bool multiply_with_onednn(const gemm::Block& block) const;

  [[nodiscard]] int64_t row_bytes() const { return panels().depth * int64_t{sizeof(uint16_t)}; }

  int64_t max_rows_;
  Matmuls all_panels_;
  Matmuls one_panel_;  // for workers that split the experts
};

}  // namespace moe_router::cpu_amx
