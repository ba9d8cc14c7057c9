// The backend whose gate goes through oneDNN.
#pragma once

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/gate/router.hpp"
#include "cpu_amx/matmul_gate.hpp"

namespace moe_router::cpu_amx {

// What a router will run on.
struct Machine {
  simd::Isa isa;  // of selection, and of our own gate kernel
  const char* name;
  MatrixUnit unit;
};

// Throws MOER_UNAVAILABLE without AVX-512, and if `automatic`, without AMX too. A CPU that falls
// short is refused before oneDNN is mapped.
Machine inspect_machine(const kit::Device& device, bool automatic);

// Tests bring another kInspect, to run the rest on any CPU.
template <Machine (*kInspect)(const kit::Device&, bool)>
class Backend : public cpu_gate::Router, public cpu_dispatch::Dispatcher {
 public:
  static constexpr const char* kName = "cpu_amx";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes = cpu_gate::kServes | simd::kServes | cpu_dispatch::kServes;

  static moer_uses probe(const kit::Device& device, bool automatic) {
    kInspect(device, automatic);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : Backend(routing, kInspect(device, false)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), machine_.name, nullptr, MOER_INFO_HOST_MEMORY};
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    return std::make_unique<MatmulGate>(args, machine_.isa, machine_.unit);
  }

 private:
  Backend(const moer_routing& routing, const Machine& machine)
      : Router(routing, machine.isa), Dispatcher(machine.isa), machine_(machine) {}

  Machine machine_;
};

}  // namespace moe_router::cpu_amx
