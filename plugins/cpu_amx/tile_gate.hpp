// A bf16 gate read in place, on AMX. It does not call oneDNN, and at decode copies no weight.
#pragma once

#include "cpu/gate/gate.hpp"

namespace moe_router::cpu_amx {

class TileGate final : public cpu_gate::InPlaceGate {
 public:
  using InPlaceGate::InPlaceGate;

  [[nodiscard]] BlockRows block_rows() const override;
  [[nodiscard]] int64_t scratch_size(int64_t rows) const override;

 private:
  void multiply(const gemm::Block& block) const noexcept override;
  [[nodiscard]] bool tiles_pay(int64_t rows) const;
};

}  // namespace moe_router::cpu_amx
