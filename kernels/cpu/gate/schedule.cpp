#include "cpu/gate/schedule.hpp"

namespace moe_router::cpu_gate {
namespace {

// Multiply-adds, some tens of microseconds of them, so that waking a thread pays.
constexpr int64_t kMinWorkerProducts = 1 << 20;

// Below this many rows a worker, reading the weight dominates, so workers split the experts.
constexpr int64_t kMinWorkerRows = 32;

// When workers split the experts, the whole batch's logits are kept. This bounds them.
constexpr int64_t kMaxSplitTokens = 1024;

// Larger batches have blocks of the same size, and so need no more workspace.
constexpr int64_t kFullBatch = 8192;

}  // namespace

Schedule::Schedule(const Gate& gate, int64_t select_scratch_size, int64_t tokens,
                   const moer_thread_pool* pool)
    : gate_(gate),
      tokens_(std::max<int64_t>(tokens, 1)),
      panels_(divide_up(gate.experts(), kMaxPanelWidth)),
      select_size_(select_scratch_size) {
  const int64_t counted = std::min(tokens_, kFullBatch);
  // Reading the weight costs about as much as one more row.
  const int64_t products = (counted + 1) * gate.padded_experts() * gate.hidden_size();
  useful_workers_ = std::clamp<int64_t>(products / kMinWorkerProducts, 1, simd::workers_of(pool));
  pool_ = useful_workers_ == 1 ? nullptr : pool;
  const int64_t workers = simd::workers_of(pool_);

  const auto [unit, most] = gate.block_rows();
  const int64_t share = std::max(kMaxSplitRows, divide_up(counted, workers));
  max_rows_ = std::min({tokens_, most, round_up(share, unit)});
  split_limit_ = pool_ == nullptr || panels_ == 1
                     ? 0
                     : std::min(useful_workers_ * kMinWorkerRows, kMaxSplitTokens);

  scratch_size_ = gate.scratch_size(max_rows_);
  scratch_at_ = workers * select_size_;
  logits_at_ = scratch_at_ + workers * scratch_size_;
  const int64_t logit_rows = std::max(workers * max_rows_, std::min(tokens_, split_limit_));
  size_ = logits_at_ + logit_rows * gate.padded_experts() * int64_t{sizeof(float)};
}

int64_t Schedule::expert_parts() const {
  return splits_experts() ? std::min(useful_workers_, panels_) : 1;
}

int64_t Schedule::block_rows() const {
  const int64_t most = splits_experts() ? std::min(max_rows_, kMaxSplitRows) : max_rows_;
  const int64_t blocks = round_up(divide_up(tokens_, most), useful_workers_ / expert_parts());
  return std::min(most, round_up(divide_up(tokens_, blocks), gate_.block_rows().unit));
}

}  // namespace moe_router::cpu_gate
