#include "cpu/experts/layout.hpp"

#include <utility>

#include "cpu/dispatch/dispatcher.hpp"

namespace moe_router::cpu_experts {
namespace {

// A GEMM writes whole panels. A line more keeps rows out of each other's sets of the cache.
int64_t padded(int64_t outputs, int64_t element_size) {
  return kit::round_up(outputs, gemm::kMaxPanelWidth) + gemm::kCacheLine / element_size;
}

}  // namespace

Layout::Layout(const kit::ExpertsBatch& batch)
    // f16 could overflow where the output does not.
    : activation_dtype(batch.hidden_states.dtype == MOER_BF16 ? MOER_BF16 : MOER_F32),
      activation_stride(padded(batch.intermediate_size, kit::size_of(activation_dtype))),
      hidden_stride(padded(batch.hidden_size, sizeof(float))) {
  const int64_t pass_tokens = std::min(batch.tokens, kPassTokens);
  const int64_t wave_rows = std::min(pass_tokens * batch.width, kWaveRows);
  const int64_t group_rows = std::min(wave_rows, kGroupRows);
  const auto take = [this](int64_t count, int64_t each) {
    return std::exchange(size, size + kit::round_up(count * each, gemm::kCacheLine));
  };
  moer_plan_size_args plan{};
  plan.num_slots = pass_tokens * batch.width;
  plan.num_experts = batch.num_experts;
  plan_workspace =
      take(static_cast<int64_t>(cpu_dispatch::Dispatcher::plan_workspace(plan).size), 1);
  offsets = take(batch.num_experts + 1, sizeof(int32_t));
  sorted_slots = take(plan.num_slots, sizeof(int32_t));
  groups = take(wave_rows, sizeof(Group));
  row_tokens = take(wave_rows, sizeof(int32_t));
  row_weights = take(wave_rows, sizeof(float));
  totals = take(pass_tokens * hidden_stride, sizeof(float));
  activations = take(wave_rows * activation_stride, kit::size_of(activation_dtype));
  expert_outputs = take(wave_rows * hidden_stride, sizeof(float));
  worker_scratch =
      std::max(group_rows * sums_stride(kJobOutputs),
               std::min(group_rows, gemm::kMaxWideRows) * sums_stride(kWideJobOutputs)) *
      int64_t{sizeof(float)};
  worker_size = worker_scratch +
                gemm::scratch_size(group_rows, std::max(batch.hidden_size, batch.intermediate_size),
                                   /*in_place=*/true);
  workers = take(batch.workers, worker_size);
}

}  // namespace moe_router::cpu_experts
