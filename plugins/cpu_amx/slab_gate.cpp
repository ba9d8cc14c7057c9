#include "cpu_amx/slab_gate.hpp"

#include <atomic>
#include <functional>

namespace moe_router::cpu_amx {
namespace {

using cpu_gate::Block;

// A slab and a block's columns for it stay in L2, and are enough work for one call of oneDNN.
constexpr int64_t kSlabColumns = 1024;
constexpr int64_t kSlabExperts = cpu_gate::kMaxPanelWidth;
constexpr int64_t kRowBytes = kSlabColumns * sizeof(uint16_t);
constexpr int64_t kSlabBytes = kSlabExperts * kRowBytes;

// Packing a slab from memory takes as long as our kernel takes to multiply it by this many rows.
constexpr int64_t kPackingRows = 8;
constexpr int64_t kMinRows = kPackingRows + 1;

}  // namespace

// A static's own guard would stay locked in a child that is forked meanwhile.
const Matmuls& slab_products(const MatrixUnit& unit) {
  static constinit std::atomic<const Matmuls*> shared;
  if (const Matmuls* found = shared) return *found;
  auto made = std::make_unique<const Matmuls>(
      unit, MatmulShape{kSlabColumns, kSlabExperts, kSlabExperts}, kMinRows, kMaxRows);
  const Matmuls* earlier = nullptr;
  return shared.compare_exchange_strong(earlier, made.get()) ? *made.release() : *earlier;
}

// oneDNN's own scratch, then the slab, its hidden states, and its share of the logits.
int64_t SlabGate::scratch_size(int64_t rows) const {
  const int64_t own = InPlaceGate::scratch_size(rows);
  if (rows < kMinRows) return own;
  const int64_t bytes_per_row = kRowBytes + kSlabExperts * int64_t{sizeof(float)};
  return std::max(own,
                  slabs_.scratch_size() + kSlabBytes + slabs_.padded_rows(rows) * bytes_per_row);
}

void SlabGate::multiply(const Block& block) const noexcept {
  if (!multiply_with_onednn(block)) InPlaceGate::multiply(block);
}

bool SlabGate::multiply_with_onednn(const Block& block) const {
  const Matmul* matmul = slabs_.holding(block.rows);
  if (block.hidden.dtype != MOER_BF16 || block.rows < kMinRows || matmul == nullptr) return false;
  const int64_t count = block.end_expert - block.first_expert;
  const int64_t slabs =
      kit::divide_up(count, kSlabExperts) * kit::divide_up(hidden_size(), kSlabColumns);
  const int64_t slab_cost = slabs_.cost(*matmul) + kPackingRows * kSlabExperts * kSlabColumns;
  if (slabs * slab_cost >= block.rows * count * hidden_size()) return false;

  std::byte* slab = block.scratch + slabs_.scratch_size();
  std::byte* hidden = slab + kSlabBytes;
  auto* sums = reinterpret_cast<float*>(hidden + matmul->rows() * kRowBytes);
  block.clear_logits();
  for (int64_t column = 0; column < hidden_size(); column += kSlabColumns) {
    stage_rows(block, column, matmul->rows(), kSlabColumns, hidden);
    for (int64_t first = block.first_expert; first < block.end_expert; first += kSlabExperts) {
      kernel_.pack_bf16(weight_, block, first, kSlabExperts, column, kSlabColumns, slab);
      if (!matmul->run(hidden, slab, sums, block.scratch)) return false;
      for (int64_t row = 0; row < block.rows; ++row) {
        float* logits = block.logits + row * block.stride + first;
        std::transform(logits, logits + std::min(kSlabExperts, block.end_expert - first),
                       sums + row * kSlabExperts, logits, std::plus());
      }
    }
  }
  return true;
}

}  // namespace moe_router::cpu_amx
