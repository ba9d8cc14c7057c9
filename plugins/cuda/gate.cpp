#include "gate.hpp"

#include <bit>

namespace moe_router::cuda {
namespace {

using simt::Matrix;
using simt::padded;

constexpr uint64_t kWorkspaceAlignment = 256;

// The rows of f32 that fit in `bytes`: a power of two, and no more than keep a large GPU busy.
int64_t rows_within(uint64_t bytes, int64_t columns) {
  const uint64_t rows = std::bit_floor(bytes / (padded(columns) * sizeof(float)));
  return static_cast<int64_t>(std::min<uint64_t>(rows, 16384));
}

uint64_t f32_region(int64_t rows, int64_t columns) {
  return kit::round_up(sizeof(float) * rows * padded(columns), kWorkspaceAlignment);
}

bool suits_blas(const Matrix& matrix) {
  return matrix.has_vector_rows() && (matrix.rows == 1 || matrix.view.stride <= INT32_MAX);
}

}  // namespace

Gemm::Gemm(const Matrix& weight, bool exact, const Blas* blas, const Gate* gate)
    : weight_(weight),
      own_(weight),
      exact_(exact),
      blas_(blas),
      gate_(gate),
      tokens_at_once_(own_.tokens_at_once()) {
  if (exact) return;
  tokens_at_once_ =
      std::min(rows_within(16 << 20, weight.rows), rows_within(64 << 20, weight.columns));
}

kit::WorkspaceNeed Gemm::workspace(int64_t max_tokens) const {
  const int64_t tokens = std::min(max_tokens, tokens_at_once_);
  const uint64_t for_blas = exact_ || tokens <= kMaxOwnTokens ? 0 : regions(tokens).end;
  return {std::max(own_.workspace(tokens).size, for_blas), kWorkspaceAlignment};
}

simt::GateSums Gemm::multiply(const Queue& queue, const Matrix& hidden, void* workspace) const {
  if (blas_ == nullptr || hidden.rows <= kMaxOwnTokens || !suits_blas(weight_)) {
    return own_.multiply(queue, hidden, workspace);
  }
  const Blas::Operands operands = operands_for(hidden, workspace);
  const Blas::Algorithm algorithm = algorithm_for(operands);
  if (!algorithm) return own_.multiply(queue, hidden, workspace);

  if (operands.hidden.view.data != hidden.view.data) simt::repack(queue, hidden, operands.hidden);
  if (operands.weight.view.data != weight_.view.data) simt::repack(queue, weight_, operands.weight);
  blas_->multiply(*algorithm, operands, queue.stream());
  return {operands.logits, 0, 1, 0, {}};
}

void Gemm::warm_up(const Context& context, const Queue& queue, Gate& gate) const {
  const Regions at = regions(tokens_at_once_);
  const uint64_t size = workspace(tokens_at_once_).size;
  const std::shared_ptr<void> memory = context.buffer(size);
  const std::shared_ptr<void> zeros = context.buffer(at.weight - at.hidden);
  check(cudaMemsetAsync(zeros.get(), 0, at.weight - at.hidden, queue.stream()), "clearing memory");
  for (int64_t tokens = 2 * kMaxOwnTokens; tokens <= tokens_at_once_; tokens *= 2) {
    for (const moer_dtype dtype : {weight_.view.dtype, moer_dtype{MOER_F32}}) {
      if (gate.algorithms.contains({dtype, tokens})) continue;
      const Matrix hidden{{zeros.get(), weight_.columns, dtype}, tokens, weight_.columns};
      gate.algorithms[{dtype, tokens}] = blas_->find_algorithm(operands_for(hidden, memory.get()));
      multiply(queue, hidden, memory.get());
    }
  }
  check(cudaStreamSynchronize(queue.stream()), "preparing a gate");
}

Gemm::Regions Gemm::regions(int64_t tokens) const {
  Regions at{};
  at.logits = Blas::scratch_size(padded(weight_.rows), tokens);
  at.hidden = at.logits + f32_region(tokens, weight_.rows);
  at.weight = at.hidden + f32_region(tokens, weight_.columns);
  at.end =
      at.weight + (weight_.view.dtype == MOER_F32 ? 0 : f32_region(weight_.rows, weight_.columns));
  return at;
}

// Each operand is the matrix itself where cuBLASLt can read that, or else the place for its copy.
Blas::Operands Gemm::operands_for(const Matrix& hidden, void* workspace) const {
  const Regions at = regions(hidden.rows);
  const moer_dtype dtype = hidden.view.dtype == weight_.view.dtype ? hidden.view.dtype : MOER_F32;
  const auto region = [&](uint64_t offset) { return static_cast<char*>(workspace) + offset; };
  const auto operand = [&](const Matrix& matrix, uint64_t offset) -> Matrix {
    if (matrix.view.dtype == dtype && matrix.columns == weight_.columns && suits_blas(matrix)) {
      return matrix;
    }
    return {{region(offset), weight_.columns, dtype}, matrix.rows, weight_.columns};
  };
  return {operand(weight_, at.weight),
          operand(hidden, at.hidden),
          {region(at.logits), padded(weight_.rows), MOER_F32},
          workspace};
}

// First that of the next power of two of tokens, which warm_up has loaded if a gate of this shape
// was prepared. Nothing promises that it fits.
Blas::Algorithm Gemm::algorithm_for(const Blas::Operands& operands) const {
  Blas::Operands rounded = operands;
  rounded.hidden.rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(operands.hidden.rows));
  rounded.hidden.view.stride = rounded.hidden.columns;
  const Blas::Algorithm loaded =
      gate_ != nullptr ? gate_->algorithms.at({rounded.hidden.view.dtype, rounded.hidden.rows})
                       : blas_->find_algorithm(rounded);
  return blas_->fits(loaded, operands) ? loaded : blas_->find_algorithm(operands);
}

}  // namespace moe_router::cuda
