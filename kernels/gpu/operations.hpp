// The part of a backend that is the same on every GPU: each operation, as launches on a queue.
// Backend derives from Operations<Backend>, and has:
//
//   using Gate = PreparedGate;   or a class derived from it
//   void on_queue(const moer_stream*, const char* doing, Submit) const;   calls submit(a QueueLike)
//   std::shared_ptr<void> buffer(uint64_t size) const;                    device memory
//
// To multiply otherwise than ExactGemm does, it hides gemm_for.
#pragma once

#include "gpu/dispatch/dispatch.hpp"
#include "gpu/gate/gate.hpp"
#include "gpu/kernels.hpp"
#include "gpu/select/selector.hpp"

namespace moe_router::simt {

template <class Backend>
class Operations {
 public:
  static constexpr kit::Served kServes = kSelectServes | kGateServes | kDispatchServes;

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    if (args.gate == nullptr && args.gate_weight == nullptr) return {};
    return backend().gemm_for(gate_of(args), weight_of(args)).workspace(args.max_tokens);
  }

  void route(const moer_route_args& args) const {
    backend().on_queue(args.stream, "routing", [&]<class Queue>(const Queue& queue) {
      const SelectCall call = selector_.call_of(args);
      if (args.logits == nullptr) {
        return run_gate(queue, args,
                        [&](int64_t first_token, int64_t tokens, const GateSums& sums) {
                          selector_.route_sums(queue, call, first_token, tokens, sums);
                        });
      }
      in_parts(matrix_of(*args.logits), Queue::kMaxBlocks,
               [&](int64_t first_token, const Matrix& logits) {
                 selector_.route_logits(queue, call, first_token, logits);
               });
    });
  }

  void logits(const moer_logits_args& args) const {
    backend().on_queue(args.stream, "running the gate", [&]<class Queue>(const Queue& queue) {
      run_gate(queue, args, [&](int64_t first_token, int64_t tokens, const GateSums& sums) {
        queue.template launch<FinishLogits>(
            {tokens, threads_for<Queue>(sums.columns), 0},
            {sums, matrix_of(*args.logits_out).some_rows(first_token, tokens).view});
      });
    });
  }

  [[nodiscard]] auto prepare_gate(const moer_gate_args& args) const {
    auto gate = std::make_unique<typename Backend::Gate>(
        args, [this](uint64_t size) { return backend().buffer(size); });
    refresh_gate(*gate, args);
    return gate;
  }

  void refresh_gate(const PreparedGate& gate, const moer_gate_args& args) const {
    backend().on_queue(args.stream, "copying a gate",
                       [&](const auto& queue) { gate.refresh(queue, args); });
  }

  [[nodiscard]] static kit::WorkspaceNeed plan_workspace(const moer_plan_size_args& args) {
    return Tiling(args.num_slots, args.num_experts, args.empty_slots).workspace();
  }

  void plan(const moer_plan_args& args) const {
    backend().on_queue(args.stream, "planning", [&](const auto& on) { simt::plan(on, args); });
  }

  void permute(const moer_permute_args& args) const {
    backend().on_queue(args.stream, "permuting", [&](const auto& on) {
      launch_on_rows<Permute>(on, kit::batch_of(args), *args.hidden_states, *args.rows);
    });
  }

  void combine(const moer_combine_args& args) const {
    backend().on_queue(args.stream, "combining", [&](const auto& on) {
      launch_on_rows<Combine>(on, kit::batch_of(args), *args.expert_outputs, *args.output);
    });
  }

  // `gate` is null for a weight that is read in place.
  static ExactGemm gemm_for(const PreparedGate* /*gate*/, const Matrix& weight) {
    return ExactGemm(weight);
  }

 protected:
  explicit Operations(const Selector& selector) : selector_(selector) {}

  // Loads every kernel that calls with these uses can launch.
  template <QueueLike Queue>
  void load_kernels(const Queue& queue, moer_uses uses) const {
    selector_.load(queue);
    if ((uses & kGateServes.uses) != 0) load(queue, GateKernels{});
    if ((uses & MOER_USE_PLAN) != 0) load(queue, PlanKernels{});
    if ((uses & MOER_USE_PERMUTE) != 0) queue.template load<Permute>();
    if ((uses & MOER_USE_COMBINE) != 0) queue.template load<Combine>();
  }

 private:
  [[nodiscard]] const Backend& backend() const { return static_cast<const Backend&>(*this); }

  template <class Args>
  static const auto* gate_of(const Args& args) {
    return kit::gate_of<typename Backend::Gate>(args.gate);
  }

  template <class Args>
  static Matrix weight_of(const Args& args) {
    return args.gate != nullptr ? gate_of(args)->weight() : matrix_of(*args.gate_weight);
  }

  // Calls step(first_token, part) for every `tokens_at_once` tokens.
  template <class Step>
  static void in_parts(const Matrix& all, int64_t tokens_at_once, Step step) {
    for (int64_t first = 0; first < all.rows; first += tokens_at_once) {
      step(first, all.some_rows(first, std::min(tokens_at_once, all.rows - first)));
    }
  }

  // For each part of the batch, queues the GEMM and then finish(first_token, tokens, sums).
  template <QueueLike Queue, class Args, class Finish>
  void run_gate(const Queue& queue, const Args& args, Finish finish) const {
    const auto gemm = backend().gemm_for(gate_of(args), weight_of(args));
    in_parts(matrix_of(*args.hidden_states), std::min(gemm.tokens_at_once(), Queue::kMaxBlocks),
             [&](int64_t first_token, const Matrix& hidden) {
               GateSums sums = gemm.multiply(queue, hidden, args.workspace);
               sums.columns = kit::logit_columns(selector_.routing());
               sums.bias =
                   args.gate != nullptr ? gate_of(args)->bias() : kit::view_of(args.gate_bias);
               finish(first_token, hidden.rows, sums);
             });
  }

  Selector selector_;
};

}  // namespace moe_router::simt
