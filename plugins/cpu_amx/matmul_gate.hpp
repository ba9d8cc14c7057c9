// A gate whose larger blocks go through oneDNN.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu_amx/matmul.hpp"

namespace moe_router::cpu_amx {

// What oneDNN may do on this machine.
struct MatrixUnit {
  bool has_bf16;
  std::string_view kernel;  // how the names of the kernels that are worth using start
};

class MatmulGate final : public cpu_gate::Gate {
 public:
  MatmulGate(const moer_gate_args& args, simd::Isa isa, const MatrixUnit& unit);

  void refresh(const moer_gate_args& args) override;
  [[nodiscard]] BlockRows block_rows() const override;
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 private:
  // Products for rising row counts. A block takes the first that holds it.
  using Matmuls = std::vector<Matmul>;

  void multiply(const cpu_gate::Block& block, std::byte* scratch) const noexcept override;
  void run(const Matmul& matmul, const cpu_gate::Block& block, bool whole,
           std::byte* scratch) const;
  void stage(const cpu_gate::Block& block, int64_t rows, std::byte* staged) const;

  [[nodiscard]] const cpu_gate::Panels& operand() const {
    return widened_ ? widened_->panels() : panels();
  }
  [[nodiscard]] int64_t row_bytes() const {
    return operand().columns * kit::size_of(operand().dtype);
  }

  std::optional<cpu_gate::PackedWeight> widened_;  // f32, if oneDNN can't take the weight's type
  int64_t min_rows_;
  int64_t max_rows_;
  Matmuls all_panels_, one_panel_;
  int64_t library_scratch_ = 0;
};

}  // namespace moe_router::cpu_amx
