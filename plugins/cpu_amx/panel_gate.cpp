#include "cpu_amx/panel_gate.hpp"

#include <atomic>
#include <functional>

namespace moe_router::cpu_amx {
namespace {

using gemm::Block;

// A panel and a block's columns for it stay in L2, and are enough work for one call of oneDNN.
constexpr int64_t kPanelColumns = 1024;
constexpr int64_t kPanelExperts = gemm::kMaxPanelWidth;
constexpr int64_t kRowBytes = kPanelColumns * sizeof(uint16_t);
constexpr int64_t kPanelBytes = kPanelExperts * kRowBytes;

// Packing a panel from memory takes as long as our kernel takes to multiply it by this many rows.
constexpr int64_t kPackingRows = 8;
constexpr int64_t kMinRows = kPackingRows + 1;

}  // namespace

// A static's own guard would stay locked in a child that is forked meanwhile.
const Matmuls& panel_matmuls(const MatrixUnit& unit) {
  static constinit std::atomic<const Matmuls*> shared;
  if (const Matmuls* found = shared) return *found;
  auto made = std::make_unique<const Matmuls>(
      unit, MatmulShape{kPanelColumns, kPanelExperts, kPanelExperts}, kMinRows, kMaxRows);
  const Matmuls* earlier = nullptr;
  return shared.compare_exchange_strong(earlier, made.get()) ? *made.release() : *earlier;
}

// oneDNN's own scratch, then the panel, its hidden states, and its share of the logits.
int64_t PanelGate::scratch_size(int64_t rows) const {
  const int64_t own = InPlaceGate::scratch_size(rows);
  if (rows < kMinRows) return own;
  const int64_t bytes_per_row = kRowBytes + kPanelExperts * int64_t{sizeof(float)};
  return std::max(
      own, matmuls_.scratch_size() + kPanelBytes + matmuls_.padded_rows(rows) * bytes_per_row);
}

void PanelGate::multiply(const Block& block) const noexcept {
  if (!multiply_with_onednn(block)) InPlaceGate::multiply(block);
}

bool PanelGate::multiply_with_onednn(const Block& block) const {
  const Matmul* matmul = matmuls_.holding(block.m);
  if (block.a.dtype != MOER_BF16 || block.m < kMinRows || matmul == nullptr) return false;
  const int64_t count = block.end_n - block.first_n;
  const int64_t panels =
      kit::divide_up(count, kPanelExperts) * kit::divide_up(hidden_size(), kPanelColumns);
  const int64_t panel_cost = matmuls_.cost(*matmul) + kPackingRows * kPanelExperts * kPanelColumns;
  if (panels * panel_cost >= block.m * count * hidden_size()) return false;

  std::byte* panel = block.scratch + matmuls_.scratch_size();
  std::byte* hidden = panel + kPanelBytes;
  auto* sums = reinterpret_cast<float*>(hidden + matmul->rows() * kRowBytes);
  block.clear_c();
  for (int64_t column = 0; column < hidden_size(); column += kPanelColumns) {
    stage_rows(block, column, matmul->rows(), kPanelColumns, hidden);
    for (int64_t first = block.first_n; first < block.end_n; first += kPanelExperts) {
      kernel_.pack_bf16(weight_, first, kPanelExperts, column, kPanelColumns, panel);
      if (!matmul->run(hidden, panel, sums, block.scratch)) return false;
      for (int64_t row = 0; row < block.m; ++row) {
        float* logits = block.c + row * block.c_stride + first;
        std::transform(logits, logits + std::min(kPanelExperts, block.end_n - first),
                       sums + row * kPanelExperts, logits, std::plus());
      }
    }
  }
  return true;
}

}  // namespace moe_router::cpu_amx
