// The backend that multiplies bf16 gates and experts on AMX, or with AVX-512's bf16 instructions.
#include "moe_router/kit/backend.hpp"

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/experts/experts.hpp"
#include "cpu/gate/router.hpp"
#include "cpu_amx/machine.hpp"
#include "cpu_amx/prepared_gate.hpp"
#include "cpu_amx/tile_gate.hpp"

namespace moe_router::cpu_amx {
namespace {

class Backend : public cpu_gate::Router,
                public cpu_dispatch::Dispatcher,
                public cpu_experts::Experts {
 public:
  static constexpr const char* kName = "cpu_amx";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes =
      cpu_gate::kServes | simd::kServes | cpu_dispatch::kServes | cpu_experts::kServes;

  static moer_uses probe(const kit::Device& device, bool automatic) {
    inspect_machine(device, automatic);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : Backend(device, routing, inspect_machine(device, false)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {
        sizeof(moer_backend_info), machine_.name, nullptr,
        MOER_INFO_HOST_MEMORY | (machine_.unit ? 0 : MOER_INFO_BATCH_INVARIANT_GATE) |
            (machine_.experts_units.matrix_unit != nullptr ? 0
                                                           : MOER_INFO_BATCH_INVARIANT_EXPERTS)};
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    if (!suits_unit(args.gate_weight)) return Router::prepare_gate(args);
    return std::make_unique<PreparedGate>(args, kernel(), *unit_);
  }

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    if (!suits_tiles(args.gate_weight)) return Router::workspace(args);
    return Router::workspace(args, TileGate(*args.gate_weight, nullptr, kernel()));
  }

  void route(const moer_route_args& args) const {
    if (!suits_tiles(args.gate_weight)) return Router::route(args);
    Router::route(args, TileGate(*args.gate_weight, args.gate_bias, kernel()));
  }

  void logits(const moer_logits_args& args) const {
    if (!suits_tiles(args.gate_weight)) return Router::logits(args);
    Router::logits(args, TileGate(*args.gate_weight, args.gate_bias, kernel()));
  }

 private:
  Backend(const kit::Device& device, const moer_routing& routing, const Machine& machine)
      : Router(routing, machine.isa, device.exact_gate(), machine.experts_units.dot_products),
        Dispatcher(isa()),
        Experts(isa(), machine.experts_units),
        machine_(machine) {
    // A handful of experts take a narrower kernel, whose panels the unit can't read.
    if (!machine_.unit || kernel().lanes != kPanelLanes) return;
    unit_ = &*machine_.unit;
    run_first_product();
  }

  // For other types the CPU has no instruction that our kernel lacks.
  [[nodiscard]] bool suits_unit(const moer_tensor* weight) const {
    return weight != nullptr && weight->dtype == MOER_BF16 && unit_ != nullptr;
  }

  [[nodiscard]] bool suits_tiles(const moer_tensor* weight) const {
    return suits_unit(weight) && unit_->is_amx;
  }

  Machine machine_;
  const MatrixUnit* unit_ = nullptr;  // machine_'s, if this router uses it
};

}  // namespace
}  // namespace moe_router::cpu_amx

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cpu_amx::Backend>();
}
