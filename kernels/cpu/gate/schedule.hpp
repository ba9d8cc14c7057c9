// How a batch of hidden states is cut into blocks and shared among the workers.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu/threads.hpp"

namespace moe_router::cpu_gate {

// The workspace holds each worker's scratch memory for selection, then each one's for the gate, and
// then logits: a block for each worker, or the whole batch where the workers split the experts.
// No size falls as tokens grow.
class Schedule {
 public:
  Schedule(const Gate& gate, int64_t select_scratch_size, int64_t tokens,
           const moer_thread_pool* pool);

  [[nodiscard]] int64_t workspace_size() const { return size_; }
  [[nodiscard]] bool splits_experts() const { return tokens_ < split_limit_; }
  // None, if the batch is too small to pay for waking it.
  [[nodiscard]] const moer_thread_pool* pool() const { return pool_; }

  [[nodiscard]] std::byte* select_scratch(void* workspace, int64_t worker) const {
    return static_cast<std::byte*>(workspace) + worker * select_size_;
  }
  [[nodiscard]] kit::View logits(void* workspace) const {
    return {static_cast<std::byte*>(workspace) + logits_at_, gate_.padded_experts(), MOER_F32};
  }

  // Computes each block's logits, and calls then(block, its first row, worker) on that worker.
  template <class Then>
  void project(const kit::View& hidden, void* workspace, const Then& then) const {
    const int64_t rows = block_rows();
    const int64_t parts = expert_parts();
    const auto boundary = [&](int64_t part) {
      return std::min(panels_ * part / parts * kMaxPanelWidth, gate_.experts());
    };
    simd::parallel_for(pool_, divide_up(tokens_, rows) * parts, [&](int64_t task, int32_t worker) {
      const int64_t first = task / parts * rows;
      const Block block{
          .a = hidden.from_row(first),
          .m = std::min(rows, tokens_ - first),
          .k = gate_.hidden_size(),
          .first_n = boundary(task % parts),
          .end_n = boundary(task % parts + 1),
          .c = logits(workspace).template row<float>(splits_experts() ? first : worker * rows),
          .c_stride = gate_.padded_experts(),
          .scratch = static_cast<std::byte*>(workspace) + scratch_at_ + worker * scratch_size_};
      gate_.project(block);
      then(block, first, worker);
    });
  }

 private:
  // Among how many tasks the experts of some rows are split.
  [[nodiscard]] int64_t expert_parts() const;
  // Such that the workers get about as many blocks each.
  [[nodiscard]] int64_t block_rows() const;

  const Gate& gate_;
  int64_t tokens_;
  int64_t panels_;
  const moer_thread_pool* pool_;
  int64_t useful_workers_;
  int64_t max_rows_, split_limit_;
  int64_t select_size_, scratch_size_, scratch_at_, logits_at_, size_;
};

}  // namespace moe_router::cpu_gate
