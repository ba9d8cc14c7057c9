// Shares a batch of hidden states out among the workers, and selects from the logits.
#include "cpu/gate/router.hpp"

#include <cstring>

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

// How a batch is cut up, and where each part of the workspace lies. No size falls as tokens grow.
class Schedule {
 public:
  Schedule(const Gate& gate, const simd::Selector& selector, int64_t tokens,
           const moer_thread_pool* pool)
      : gate_(gate), tokens_(std::max<int64_t>(tokens, 1)) {
    const Panels& weight = gate.panels();
    const int64_t counted = std::min(tokens_, kFullBatch);
    // Reading the weight costs about as much as one more row.
    const int64_t products = (counted + 1) * weight.padded_experts * weight.columns;
    useful_workers_ = std::clamp<int64_t>(products / kMinWorkerProducts, 1, simd::workers_of(pool));
    const int64_t workers = useful_workers_ == 1 ? 1 : simd::workers_of(pool);

    const auto [unit, most] = gate.block_rows();
    const int64_t share = std::max(kMaxSplitRows, divide_up(counted, workers));
    max_rows_ = std::min({tokens_, most, round_up(share, unit)});
    split_limit_ = useful_workers_ == 1 || weight.count == 1
                       ? 0
                       : std::min(useful_workers_ * kMinWorkerRows, kMaxSplitTokens);

    select_size_ = static_cast<int64_t>(selector.scratch_size());
    scratch_size_ = gate.scratch_size(max_rows_);
    scratch_at_ = workers * select_size_;
    logits_at_ = scratch_at_ + workers * scratch_size_;
    const int64_t logit_rows = std::max(workers * max_rows_, std::min(tokens_, split_limit_));
    size_ = logits_at_ + logit_rows * weight.padded_experts * int64_t{sizeof(float)};
  }

  [[nodiscard]] int64_t workspace_size() const { return size_; }
  [[nodiscard]] bool splits_experts() const { return tokens_ < split_limit_; }
  // No pool, if the batch is too small to pay for waking it.
  [[nodiscard]] const moer_thread_pool* pool_to_use(const moer_thread_pool* pool) const {
    return useful_workers_ == 1 ? nullptr : pool;
  }

  // Among how many tasks a block's panels are split.
  [[nodiscard]] int64_t parts() const {
    return splits_experts() ? std::min(useful_workers_, gate_.panels().count) : 1;
  }

  // Rows in a block, such that the workers get about as many blocks each.
  [[nodiscard]] int64_t rows() const {
    const int64_t most = splits_experts() ? std::min(max_rows_, kMaxSplitRows) : max_rows_;
    const int64_t blocks = round_up(divide_up(tokens_, most), useful_workers_ / parts());
    return std::min(most, round_up(divide_up(tokens_, blocks), gate_.block_rows().unit));
  }

  [[nodiscard]] std::byte* select_scratch(void* workspace, int64_t worker) const {
    return static_cast<std::byte*>(workspace) + worker * select_size_;
  }
  [[nodiscard]] std::byte* gate_scratch(void* workspace, int64_t worker) const {
    return static_cast<std::byte*>(workspace) + scratch_at_ + worker * scratch_size_;
  }
  [[nodiscard]] float* logits(void* workspace, int64_t row) const {
    return reinterpret_cast<float*>(static_cast<std::byte*>(workspace) + logits_at_) +
           row * gate_.panels().padded_experts;
  }

 private:
  const Gate& gate_;
  int64_t tokens_;
  int64_t useful_workers_;
  int64_t max_rows_, split_limit_;
  int64_t select_size_, scratch_size_, scratch_at_, logits_at_, size_;
};

void copy_logits(const Panels& weight, const Block& block, const kit::View& to) {
  const int64_t first = block.first_panel * weight.width;
  const int64_t end = std::min(block.end_panel * weight.width, weight.experts);
  for (int64_t row = 0; row < block.rows; ++row) {
    std::memcpy(to.row<float>(row) + first, block.logits + row * weight.padded_experts + first,
                (end - first) * sizeof(float));
  }
}

}  // namespace

kit::WorkspaceNeed Router::workspace(const moer_workspace_args& args) const {
  if (args.gate == nullptr) return selector_.workspace(args.max_tokens, args.pool);
  const Schedule schedule(*kit::gate_of<Gate>(args.gate), selector_, args.max_tokens, args.pool);
  return {static_cast<uint64_t>(schedule.workspace_size()), simd::kScratchAlignment};
}

void Router::route_through_gate(const moer_route_args& args) const {
  const Gate& gate = *kit::gate_of<Gate>(args.gate);
  const Panels& weight = gate.panels();
  const kit::View hidden = kit::view_of(args.hidden_states);
  const kit::View logits_out = kit::view_of(args.logits_out);
  kit::Batch batch = kit::batch_of(routing_, args);

  const Schedule schedule(gate, selector_, batch.tokens, args.pool);
  const moer_thread_pool* pool = schedule.pool_to_use(args.pool);
  const bool splits_experts = schedule.splits_experts();
  const int64_t rows = schedule.rows();
  const int64_t parts = schedule.parts();
  const auto view = [&](float* logits) {
    return kit::View{logits, weight.padded_experts, MOER_F32};
  };

  simd::parallel_for(
      pool, divide_up(batch.tokens, rows) * parts, [&](int64_t task, int32_t worker) {
        const int64_t first = task / parts * rows;
        const int64_t part = task % parts;
        const Block block{simd::from_row(hidden, first), std::min(rows, batch.tokens - first),
                          weight.count * part / parts, weight.count * (part + 1) / parts,
                          schedule.logits(args.workspace, splits_experts ? first : worker * rows)};
        gate.project(block, schedule.gate_scratch(args.workspace, worker));
        if (logits_out) copy_logits(weight, block, simd::from_row(logits_out, first));
        if (splits_experts) return;
        selector_.select(batch, view(block.logits), first, block.rows,
                         schedule.select_scratch(args.workspace, worker));
      });

  if (splits_experts) {
    batch.logits = view(schedule.logits(args.workspace, 0));
    selector_.route(batch, pool, schedule.select_scratch(args.workspace, 0));
  }
}

}  // namespace moe_router::cpu_gate
