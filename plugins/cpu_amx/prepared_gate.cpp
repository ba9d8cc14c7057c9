#include "cpu_amx/prepared_gate.hpp"

namespace moe_router::cpu_amx {
namespace {

using gemm::Block;
using gemm::Panels;

// Fewer rows are bound by reading the weight, which oneDNN does up to a fifth slower than we do.
constexpr int64_t kMinRows = 8;

// Bounds a worker's copy of its hidden states when rows are very long.
constexpr int64_t kMaxStagedBytes = 8 << 20;

}  // namespace

PreparedGate::PreparedGate(const moer_gate_args& args, const gemm::Kernel& kernel,
                           const MatrixUnit& unit)
    : cpu_gate::PreparedGate(args, kernel),
      max_rows_(
          std::clamp(kMaxStagedBytes / row_bytes() / kRowUnit * kRowUnit, kRowUnit, kMaxRows)),
      all_panels_(unit, {panels().depth, padded_experts(), panels().width}, kMinRows, max_rows_),
      one_panel_(unit, {panels().depth, panels().width, panels().width}, kMinRows,
                 panels().count > 1 ? std::min(max_rows_, cpu_gate::kMaxSplitRows) : 0) {}

// oneDNN's own scratch, then padded hidden states, then padded logits.
int64_t PreparedGate::scratch_size(int64_t rows) const {
  int64_t size = cpu_gate::PreparedGate::scratch_size(rows);
  if (rows < kMinRows) return size;
  for (const Matmuls* matmuls : {&all_panels_, &one_panel_}) {
    const int64_t bytes_per_row = row_bytes() + padded_experts() * int64_t{sizeof(float)};
    size = std::max(size, matmuls->scratch_size() + matmuls->padded_rows(rows) * bytes_per_row);
  }
  return size;
}

void PreparedGate::multiply(const Block& block) const noexcept {
  if (!multiply_with_onednn(block)) cpu_gate::PreparedGate::multiply(block);
}

bool PreparedGate::multiply_with_onednn(const Block& block) const {
  if (block.a.dtype != MOER_BF16 || block.m < kMinRows) return false;
  const Panels& weight = panels();
  const int64_t count = block.end_n - block.first_n;
  const bool whole = count == experts();
  const Matmuls& matmuls = whole ? all_panels_ : one_panel_;
  const int64_t step = whole ? padded_experts() : weight.width;
  const Matmul* matmul = matmuls.holding(block.m);
  if (matmul == nullptr ||
      kit::divide_up(count, step) * matmuls.cost(*matmul) >= block.m * count * hidden_size()) {
    return false;
  }

  // oneDNN's fast kernels take only dense rows, and exactly as many as they were made for.
  const bool exact_rows = block.m == matmul->rows();
  std::byte* staged = block.scratch + matmuls.scratch_size();
  const void* hidden = block.a.data;
  if (!exact_rows || block.a.stride != weight.depth || hidden_size() != weight.depth) {
    for (int64_t row = 0; row < matmul->rows(); ++row) {
      auto* to = reinterpret_cast<uint16_t*>(staged) + row * weight.depth;
      const int64_t used = row < block.m ? hidden_size() : 0;
      if (used != 0) std::copy_n(block.a.row<uint16_t>(row), used, to);
      std::fill(to + used, to + weight.depth, 0);
    }
    hidden = staged;
  }
  if (whole && exact_rows) return matmul->run(hidden, weight.data, block.c, block.scratch);

  auto* logits = reinterpret_cast<float*>(staged + matmul->rows() * row_bytes());
  for (int64_t first = block.first_n; first < block.end_n; first += step) {
    const std::byte* panel = weight.data + first / weight.width * weight.bytes_each;
    if (!matmul->run(hidden, panel, logits, block.scratch)) return false;
    for (int64_t row = 0; row < block.m; ++row) {
      std::copy_n(logits + row * step, std::min(step, experts() - first),
                  block.c + row * block.c_stride + first);
    }
  }
  return true;
}

}  // namespace moe_router::cpu_amx
