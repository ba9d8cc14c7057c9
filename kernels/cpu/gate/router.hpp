// All of a CPU backend but its choice of gate.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu/select/selector.hpp"
#include "cpu/select/served.hpp"

namespace moe_router::cpu_gate {

constexpr kit::Served kServes{MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT};

class Router {
 public:
  using Gate = cpu_gate::Gate;

  Router(const moer_routing& routing, simd::Isa isa)
      : routing_(routing), isa_(isa), selector_(routing, isa) {}

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const;

  void route(const moer_route_args& args) const {
    if (args.gate != nullptr) return route_through_gate(args);
    selector_.route(kit::batch_of(routing_, args), args.pool, args.workspace);
  }

  static void refresh_gate(Gate& gate, const moer_gate_args& args) { gate.refresh(args); }

 protected:
  [[nodiscard]] simd::Isa isa() const { return isa_; }

 private:
  void route_through_gate(const moer_route_args& args) const;

  moer_routing routing_;
  simd::Isa isa_;
  simd::Selector selector_;
};

}  // namespace moe_router::cpu_gate
