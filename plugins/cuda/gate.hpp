// The gate: our own GEMM for small batches, and cuBLASLt's for large ones. All of it but the
// destructors needs the router's context to be current.
#pragma once

#include <map>

#include "blas.hpp"
#include "gpu/gate/gate.hpp"
#include "queue.hpp"

namespace moe_router::cuda {

struct Gate : simt::PreparedGate {
  using PreparedGate::PreparedGate;

  // By the operands' type, and a power of two of tokens.
  std::map<std::pair<moer_dtype, int64_t>, Blas::Algorithm> algorithms;
};

// With one weight. cuBLASLt takes operands of one type only, so where the hidden states have
// another, both are widened to f32 in the workspace.
class Gemm {
 public:
  // One tile of our kernel. vLLM's own GEMMs give way to cuBLAS at about this size too.
  static constexpr int64_t kMaxOwnTokens = 16;

  // `blas` is null until it is open, and `gate` for a weight that is read in place.
  Gemm(const simt::Matrix& weight, bool exact, const Blas* blas, const Gate* gate);

  [[nodiscard]] int64_t tokens_at_once() const { return tokens_at_once_; }

  // It is the same whether cuBLASLt is open or not, so that a caller's stays large enough.
  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens) const;

  simt::GateSums multiply(const Queue& queue, const simt::Matrix& hidden, void* workspace) const;

  // Finds the gate's algorithms and runs each once, so that what can fail fails now and cuBLASLt's
  // kernels are loaded.
  void warm_up(const Context& context, const Queue& queue, Gate& gate) const;

 private:
  // Offsets in a workspace, which starts with cuBLASLt's scratch.
  struct Regions {
    uint64_t logits, hidden, weight, end;
  };

  [[nodiscard]] Regions regions(int64_t tokens) const;
  [[nodiscard]] Blas::Operands operands_for(const simt::Matrix& hidden, void* workspace) const;
  [[nodiscard]] Blas::Algorithm algorithm_for(const Blas::Operands& operands) const;

  simt::Matrix weight_;
  simt::ExactGemm own_;
  bool exact_;
  const Blas* blas_;
  const Gate* gate_;
  int64_t tokens_at_once_;
};

}  // namespace moe_router::cuda
