#include "cpu/gate/router.hpp"

#include "cpu/gate/schedule.hpp"

namespace moe_router::cpu_gate {
namespace {

const Gate& prepared(const moer_gate* gate) { return *kit::gate_of<PreparedGate>(gate); }

void copy_logits(const Block& block, const kit::View& to, int64_t first_row) {
  for (int64_t row = 0; row < block.m; ++row) {
    const float* from = block.c + row * block.c_stride;
    std::copy(from + block.first_n, from + block.end_n,
              to.row<float>(first_row + row) + block.first_n);
  }
}

}  // namespace

kit::WorkspaceNeed Router::gate_workspace(const moer_workspace_args& args) const {
  if (args.gate != nullptr) return workspace(args, prepared(args.gate));
  return workspace(args, InPlaceGate(*args.gate_weight, nullptr, kernel_));
}

void Router::route_logits(const moer_route_args& args) const {
  selector_.route(kit::batch_of(routing_, args), args.pool, args.workspace);
}

void Router::route_hidden_states(const moer_route_args& args) const {
  if (args.gate != nullptr) return route(args, prepared(args.gate));
  route(args, InPlaceGate(*args.gate_weight, args.gate_bias, kernel_, dot_products_));
}

void Router::logits(const moer_logits_args& args) const {
  if (args.gate != nullptr) return logits(args, prepared(args.gate));
  logits(args, InPlaceGate(*args.gate_weight, args.gate_bias, kernel_, dot_products_));
}

kit::WorkspaceNeed Router::workspace(const moer_workspace_args& args,
                                     const cpu_gate::Gate& gate) const {
  const Schedule schedule(gate, selector_.scratch_size(), args.max_tokens, args.pool);
  return {static_cast<uint64_t>(schedule.workspace_size()), simd::kScratchAlignment};
}

// Each block is selected from while its logits are in cache, unless it lacks some of the experts.
void Router::route(const moer_route_args& args, const cpu_gate::Gate& gate) const {
  kit::Batch batch = kit::batch_of(routing_, args);
  const kit::View logits_out = kit::view_of(args.logits_out);
  const Schedule schedule(gate, selector_.scratch_size(), batch.tokens, args.pool);
  schedule.project(kit::view_of(args.hidden_states), args.workspace,
                   [&](const Block& block, int64_t first_row, int32_t worker) {
                     if (logits_out) copy_logits(block, logits_out, first_row);
                     if (schedule.splits_experts()) return;
                     selector_.select(batch, {block.c, block.c_stride, MOER_F32}, first_row,
                                      block.m, schedule.select_scratch(args.workspace, worker));
                   });
  if (schedule.splits_experts()) {
    batch.logits = schedule.logits(args.workspace);
    selector_.route(batch, schedule.pool(), schedule.select_scratch(args.workspace, 0));
  }
}

void Router::logits(const moer_logits_args& args, const cpu_gate::Gate& gate) const {
  const kit::View logits_out = kit::view_of(args.logits_out);
  const Schedule schedule(gate, selector_.scratch_size(), args.hidden_states->shape[0], args.pool);
  schedule.project(kit::view_of(args.hidden_states), args.workspace,
                   [&](const Block& block, int64_t first_row, int32_t /*worker*/) {
                     copy_logits(block, logits_out, first_row);
                   });
}

}  // namespace moe_router::cpu_gate
