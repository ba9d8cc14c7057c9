// The routing of both CPU backends: the gate, selection, or one after the other.
#pragma once

#include "cpu/gate/gate.hpp"
#include "cpu/select/selector.hpp"
#include "cpu/select/served.hpp"

namespace moe_router::cpu_gate {

// Whatever names one of these in `uses` may run a gate.
constexpr moer_uses kGateUses =
    MOER_USE_HIDDEN_STATES | MOER_USE_GATE_IN_PLACE | MOER_USE_GATE_LOGITS;

constexpr kit::Served kServes{kGateUses | MOER_USE_LOGITS_OUT, MOER_SETTING_EXACT_GATE};

class Router {
 public:
  using Gate = PreparedGate;

  Router(const moer_routing& routing, simd::Isa isa, bool exact_gate, bool dot_products)
      : routing_(routing),
        isa_(isa),
        selector_(routing, isa),
        kernel_(gemm::choose_kernel(kit::logit_columns(routing), isa, exact_gate)),
        dot_products_(dot_products) {}

  // The host asks before every call, so the answer for logits is inlined.
  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    if (args.gate != nullptr || args.gate_weight != nullptr) return gate_workspace(args);
    return selector_.workspace(args.max_tokens, args.pool);
  }

  [[gnu::flatten]] void route(const moer_route_args& args) const {
    if (args.hidden_states != nullptr) return route_hidden_states(args);
    if (!passes_nothing_optional(args)) return route_logits(args);
    // As route_logits, but here the compiler knows which views are empty, and saves two jumps each.
    selector_.route(kit::batch_of(routing_, args), args.pool, args.workspace);
  }

  void logits(const moer_logits_args& args) const;

  [[nodiscard]] std::unique_ptr<PreparedGate> prepare_gate(const moer_gate_args& args) const {
    return std::make_unique<PreparedGate>(args, kernel_, dot_products_);
  }
  static void refresh_gate(PreparedGate& gate, const moer_gate_args& args) { gate.refresh(args); }

 protected:
  [[nodiscard]] simd::Isa isa() const { return isa_; }
  [[nodiscard]] const Kernel& kernel() const { return kernel_; }

  // The same operations, with `gate` in the place of the one that the call names.
  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args,
                                             const cpu_gate::Gate& gate) const;
  void route(const moer_route_args& args, const cpu_gate::Gate& gate) const;
  void logits(const moer_logits_args& args, const cpu_gate::Gate& gate) const;

 private:
  static MOER_INLINE bool passes_nothing_optional(const moer_route_args& args) {
    return kit::all_rows<moer_route_args>([&](auto at) MOER_ROW_VISITOR {
      // Unhinted, GCC takes the end of so many tests for cold code, and optimizes it for size.
      return at.kRow.use == 0 || at.kRow.view == nullptr ||
             __builtin_expect(args.*at.kRow.member == nullptr, 1);
    });
  }

  [[nodiscard]] kit::WorkspaceNeed gate_workspace(const moer_workspace_args& args) const;
  void route_logits(const moer_route_args& args) const;
  void route_hidden_states(const moer_route_args& args) const;

  moer_routing routing_;
  simd::Isa isa_;
  simd::Selector selector_;
  const Kernel& kernel_;
  bool dot_products_;
};

}  // namespace moe_router::cpu_gate
