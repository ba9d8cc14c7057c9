// Cuts a call into passes, and each pass into waves.
#include "cpu/experts/experts.hpp"

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/experts/wave.hpp"
#include "moe_router/kit/batch.hpp"

namespace moe_router::cpu_experts {

MOER_DECLARE_PER_ISA(extern const Epilogue kEpilogue)

namespace {

moer_tensor vector_at(int32_t* data, int64_t size) {
  return {sizeof(moer_tensor), data, MOER_I32, 1, {size, 0}, 1};
}

void sort_slots(const Pass& pass, const moer_tensor* expert_map) {
  const kit::ExpertsBatch& batch = pass.batch;
  const moer_tensor ids{sizeof(moer_tensor),         batch.ids.data,  batch.ids.dtype, 2,
                        {batch.tokens, batch.width}, batch.ids.stride};
  const moer_tensor offsets =
      vector_at(pass.at<int32_t>(pass.layout.offsets), batch.num_experts + 1);
  const moer_tensor sorted_slots =
      vector_at(pass.at<int32_t>(pass.layout.sorted_slots), batch.tokens * batch.width);
  moer_plan_args plan{};
  plan.num_experts = batch.num_experts;
  plan.block_size = 1;
  plan.ids = &ids;
  plan.expert_map = expert_map;
  plan.offsets = &offsets;
  plan.sorted_slots = &sorted_slots;
  plan.workspace = pass.at<std::byte>(pass.layout.plan_workspace);
  cpu_dispatch::Dispatcher::plan(plan);
}

// An expert's rows go in groups of about the same size. They are smaller where there would
// otherwise be fewer jobs than workers, as when one expert takes every slot.
void run_waves(const Pass& pass) {
  const int32_t* offsets = pass.at<int32_t>(pass.layout.offsets);
  const int64_t outputs = std::min(pass.batch.hidden_size, pass.batch.intermediate_size);
  const int64_t groups =
      kit::divide_up(pass.batch.workers, kit::divide_up(outputs, gemm::kMaxPanelWidth));
  const int64_t most = std::clamp<int64_t>(offsets[pass.batch.num_experts] / groups, 1, kGroupRows);
  Wave wave(pass);
  for (int32_t expert = 0; expert < pass.batch.num_experts; ++expert) {
    for (int64_t left = offsets[expert + 1] - offsets[expert]; left > 0;) {
      const int64_t rows = kit::divide_up(left, kit::divide_up(left, most));
      if (wave.rows() + rows > kWaveRows) wave.run(/*is_last=*/false);
      wave.add_group(expert, rows);
      left -= rows;
    }
  }
  wave.run(/*is_last=*/true);
}

}  // namespace

Experts::Experts(simd::Isa isa, const gemm::Bf16Units& units)
    : kernels_{gemm::kernel_of(isa), *MOER_FOR_ISA(isa, kEpilogue), units} {}

kit::WorkspaceNeed Experts::experts_workspace(const moer_experts_args& args) {
  return {static_cast<uint64_t>(Layout(kit::batch_of(args)).size), gemm::kCacheLine};
}

void Experts::experts(const moer_experts_args& args) const {
  const kit::ExpertsBatch whole = kit::batch_of(args);
  Pass pass{whole, Layout(whole), static_cast<std::byte*>(args.workspace), args.pool, kernels_};
  for (int64_t first = 0; first < whole.tokens; first += kPassTokens) {
    pass.batch.tokens = std::min(kPassTokens, whole.tokens - first);
    pass.batch.hidden_states = whole.hidden_states.from_row(first);
    pass.batch.output = whole.output.from_row(first);
    if (whole.width > 0) {
      pass.batch.ids = whole.ids.from_row(first);
      pass.batch.weights = whole.weights.from_row(first);
    }
    sort_slots(pass, args.expert_map);
    run_waves(pass);
  }
}

}  // namespace moe_router::cpu_experts
