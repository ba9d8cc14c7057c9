// The backend that multiplies bf16 gates with oneDNN.
#include "moe_router/kit/backend.hpp"

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/gate/router.hpp"
#include "cpu_amx/in_place_gate.hpp"
#include "cpu_amx/machine.hpp"
#include "cpu_amx/prepared_gate.hpp"

namespace moe_router::cpu_amx {
namespace {

class Backend : public cpu_gate::Router, public cpu_dispatch::Dispatcher {
 public:
  static constexpr const char* kName = "cpu_amx";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes = cpu_gate::kServes | simd::kServes | cpu_dispatch::kServes;

  static moer_uses probe(const kit::Device& device, bool automatic) {
    inspect_machine(device, automatic);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : Backend(device, routing, inspect_machine(device, false)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), machine_.name, nullptr,
            MOER_INFO_HOST_MEMORY | (machine_.unit ? 0 : MOER_INFO_BATCH_INVARIANT_GATE)};
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    if (!suits_onednn(args.gate_weight)) return Router::prepare_gate(args);
    return std::make_unique<PreparedGate>(args, kernel(), slabs_->unit());
  }

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    if (!suits_onednn(args.gate_weight)) return Router::workspace(args);
    return Router::workspace(args, InPlaceGate(*args.gate_weight, nullptr, kernel(), *slabs_));
  }

  void route(const moer_route_args& args) const {
    if (!suits_onednn(args.gate_weight)) return Router::route(args);
    Router::route(args, InPlaceGate(*args.gate_weight, args.gate_bias, kernel(), *slabs_));
  }

  void logits(const moer_logits_args& args) const {
    if (!suits_onednn(args.gate_weight)) return Router::logits(args);
    Router::logits(args, InPlaceGate(*args.gate_weight, args.gate_bias, kernel(), *slabs_));
  }

 private:
  Backend(const kit::Device& device, const moer_routing& routing, const Machine& machine)
      : Router(routing, machine.isa, device.exact_gate()), Dispatcher(isa()), machine_(machine) {
    // A handful of experts take a narrower kernel, whose panels oneDNN can't read.
    if (machine.unit && kernel().lanes == kPanelLanes) {
      slabs_ = &slab_products(*machine.unit);
    }
  }

  // In f32 oneDNN has no instruction that our kernel lacks.
  [[nodiscard]] bool suits_onednn(const moer_tensor* weight) const {
    return weight != nullptr && weight->dtype == MOER_BF16 && slabs_ != nullptr;
  }

  Machine machine_;
  const Matmuls* slabs_ = nullptr;  // null if oneDNN is not used
};

}  // namespace
}  // namespace moe_router::cpu_amx

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cpu_amx::Backend>();
}
