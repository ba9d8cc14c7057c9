// The gate's matrix product, through cuBLASLt. All of it needs the router's context to be current.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <vector>

#include "moe_router/kit/batch.hpp"

namespace moe_router::cuda {

// What every pointer and row length here is a multiple of, in bytes: tensor cores need it.
constexpr int kOperandAlignment = 16;

// logits = hidden * weight^T, from operands of one type, summed and stored in f32.
class Matmul {
 public:
  struct Operands {
    const void* weight;  // experts rows of `width`
    kit::View hidden;
    int64_t rows;
    float* logits;  // rows of `experts`
    void* scratch;  // scratch_size(experts, rows) bytes, aligned to 256
  };

  // Opens cuBLASLt, and finds an algorithm for each power of two up to max_rows.
  Matmul(moer_dtype dtype, int64_t experts, int64_t width, int64_t max_rows);
  Matmul(const Matmul&) = delete;
  Matmul& operator=(const Matmul&) = delete;

  static uint64_t scratch_size(int64_t experts, int64_t rows);

  void run(const Operands& operands, cudaStream_t stream) const;

 private:
  struct Layouts;

  [[nodiscard]] Layouts layouts(int64_t rows, int64_t stride) const;
  [[nodiscard]] cublasLtMatmulAlgo_t find_algorithm(Layouts& shapes, int64_t rows) const;

  moer_dtype dtype_;
  int64_t experts_;
  int64_t width_;
  std::shared_ptr<cublasLtContext> handle_;
  mutable cublasLtMatmulDescOpaque_t operation_{};  // only read, through an API without const
  std::vector<cublasLtMatmulAlgo_t> algorithms_;    // for 1, 2, 4... rows
};

}  // namespace moe_router::cuda
