#include "cpu_amx/matmul_gate.hpp"

#include <array>
#include <cstring>

#include "cpu/select/selector.hpp"

namespace moe_router::cpu_amx {
namespace {

using cpu_gate::Block;
using cpu_gate::Panels;

// Compiling a product takes about a millisecond, so there are few, and blocks are padded to fit.
// oneDNN itself goes through a large batch in at most 256 rows at a time.
constexpr std::array<int64_t, 13> kRowCounts{2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256};
constexpr int64_t kRowUnit = 32;

// One row is bound by reading the weight, where oneDNN only adds its fixed cost. In f32 it has no
// instruction that our kernel lacks, and so needs more rows to earn that cost.
constexpr int64_t kMinBf16Rows = 2;
constexpr int64_t kMinF32Rows = 32;

// Bounds a worker's copy of its hidden states when rows are very long.
constexpr int64_t kMaxStagedBytes = 8 << 20;

int64_t padded_rows(int64_t rows) {
  return *std::lower_bound(kRowCounts.begin(), kRowCounts.end(), rows);
}

const Matmul* made_for(const std::vector<Matmul>& matmuls, int64_t rows) {
  const auto found = std::find_if(matmuls.begin(), matmuls.end(),
                                  [rows](const Matmul& matmul) { return matmul.rows() == rows; });
  return found == matmuls.end() ? nullptr : &*found;
}

void widen(const uint16_t* from, moer_dtype dtype, int64_t count, float* to) {
  if (dtype == MOER_BF16) {
    std::transform(from, from + count, to, [](uint16_t bits) { return kit::from_bf16(bits); });
  } else {
    std::transform(from, from + count, to, [](uint16_t bits) { return kit::from_f16(bits); });
  }
}

}  // namespace

MatmulGate::MatmulGate(const moer_gate_args& args, simd::Isa isa, const MatrixUnit& unit)
    : Gate(args, isa, kPanelLanes) {
  const bool bf16 = panels().dtype == MOER_BF16 && unit.has_bf16;
  if (!bf16 && panels().dtype != MOER_F32) {
    widened_.emplace(*args.gate_weight, MOER_F32, kPanelLanes);
  }
  min_rows_ = bf16 ? kMinBf16Rows : kMinF32Rows;
  max_rows_ =
      std::clamp(kMaxStagedBytes / row_bytes() / kRowUnit * kRowUnit, kRowUnit, kRowCounts.back());

  // oneDNN may have no fast kernel for some row counts. Those are left to ours.
  const auto compile = [&](Matmuls& matmuls, int64_t experts, int64_t most) {
    for (const int64_t rows : kRowCounts) {
      if (rows < min_rows_ || rows > most) continue;
      std::optional<Matmul> matmul = Matmul::create(operand(), rows, experts, unit.kernel);
      if (!matmul) continue;
      library_scratch_ = std::max(library_scratch_, matmul->scratch_size());
      matmuls.push_back(std::move(*matmul));
    }
  };
  compile(all_panels_, operand().padded_experts, max_rows_);
  if (operand().count > 1) {
    compile(one_panel_, operand().width, std::min(max_rows_, cpu_gate::kMaxSplitRows));
  }
  library_scratch_ = cpu_gate::round_up(library_scratch_, cpu_gate::kCacheLine);
}

void MatmulGate::refresh(const moer_gate_args& args) {
  Gate::refresh(args);
  if (widened_) widened_->fill(*args.gate_weight);
}

MatmulGate::BlockRows MatmulGate::block_rows() const { return {kRowUnit, max_rows_}; }

// oneDNN's own scratch, then padded hidden states, then padded logits.
int64_t MatmulGate::scratch_size(int64_t rows) const {
  if (rows < min_rows_) return 0;
  const int64_t logit_bytes = operand().padded_experts * int64_t{sizeof(float)};
  return library_scratch_ + padded_rows(rows) * (row_bytes() + logit_bytes);
}

void MatmulGate::multiply(const Block& block, std::byte* scratch) const noexcept {
  const bool whole = block.end_panel - block.first_panel == operand().count;
  const Matmul* matmul = made_for(whole ? all_panels_ : one_panel_, padded_rows(block.rows));
  const bool would_narrow = operand().dtype == MOER_BF16 && block.hidden.dtype != MOER_BF16;
  if (matmul == nullptr || block.rows < min_rows_ || would_narrow) {
    return Gate::multiply(block, scratch);
  }
  try {
    run(*matmul, block, whole, scratch);
  } catch (const std::exception&) {
    // oneDNN takes a little from the heap on each call. Our kernel takes none, and cannot fail.
    Gate::multiply(block, scratch);
  }
}

// oneDNN's fast kernels take only dense rows, and exactly as many as they were made for.
void MatmulGate::run(const Matmul& matmul, const Block& block, bool whole,
                     std::byte* scratch) const {
  const Panels& weight = operand();
  const bool exact_rows = block.rows == matmul.rows();
  std::byte* staged = scratch + library_scratch_;
  const void* hidden = block.hidden.data;
  if (!exact_rows || block.hidden.dtype != weight.dtype || block.hidden.stride != weight.columns ||
      weight.hidden_size != weight.columns) {
    stage(block, matmul.rows(), staged);
    hidden = staged;
  }
  if (whole && exact_rows) return matmul.run(hidden, weight.data, block.logits, scratch);

  auto* logits = reinterpret_cast<float*>(staged + matmul.rows() * row_bytes());
  const int64_t step = whole ? weight.count : 1;
  const int64_t stride = whole ? weight.padded_experts : weight.width;
  for (int64_t panel = block.first_panel; panel < block.end_panel; panel += step) {
    matmul.run(hidden, weight.data + panel * weight.bytes_each, logits, scratch);
    const int64_t first = panel * weight.width;
    for (int64_t row = 0; row < block.rows; ++row) {
      std::copy_n(logits + row * stride, std::min(stride, weight.experts - first),
                  block.logits + row * weight.padded_experts + first);
    }
  }
}

void MatmulGate::stage(const Block& block, int64_t rows, std::byte* staged) const {
  const Panels& weight = operand();
  const int64_t used = weight.hidden_size * kit::size_of(weight.dtype);
  for (int64_t row = 0; row < block.rows; ++row, staged += row_bytes()) {
    const void* from = simd::from_row(block.hidden, row).data;
    if (block.hidden.dtype == weight.dtype) {
      std::memcpy(staged, from, used);
    } else {
      widen(static_cast<const uint16_t*>(from), block.hidden.dtype, weight.hidden_size,
            reinterpret_cast<float*>(staged));
    }
    std::memset(staged + used, 0, row_bytes() - used);
  }
  std::memset(staged, 0, (rows - block.rows) * row_bytes());
}

}  // namespace moe_router::cpu_amx
