// GEMMs through cuBLASLt. All of it needs the router's context to be current.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <optional>

#include "gpu/elements.hpp"

namespace moe_router::cuda {

class Blas {
 public:
  // logits = hidden * weight^T, from operands of one type, summed and stored in f32. All three
  // have rows on 16-byte boundaries, which tensor cores need.
  struct Operands {
    simt::Matrix weight, hidden;
    kit::View logits;
    void* scratch;  // scratch_size bytes, aligned to 256
  };
  using Algorithm = std::optional<cublasLtMatmulAlgo_t>;

  // Null where no cuBLASLt can be loaded.
  static std::unique_ptr<Blas> open();
  ~Blas();

  static uint64_t scratch_size(int64_t experts, int64_t rows);

  // These two read only the operands' types and shapes.
  [[nodiscard]] Algorithm find_algorithm(const Operands& operands) const;
  [[nodiscard]] bool fits(const Algorithm& algorithm, const Operands& operands) const;

  void multiply(const cublasLtMatmulAlgo_t& algorithm, const Operands& operands,
                cudaStream_t stream) const;

 private:
  struct Functions;
  struct Descriptors;

  explicit Blas(std::unique_ptr<const Functions> functions);

  std::unique_ptr<const Functions> lt_;
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace moe_router::cuda
