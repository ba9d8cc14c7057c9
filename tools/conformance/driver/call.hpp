// Builds a call in a backend's memory, for tests, benchmarks and the command:
//
//   const Case test = make_case(seed, {.uses = served});
//   const Verdict verdict = check(test, plugin_target(plugin, test));
//   if (verdict.level != Level::kIdentical) report(verdict.difference, test.describe());
#pragma once

#include <optional>

#include "driver/memory.hpp"
#include "judge/compare.hpp"

namespace moe_router::conformance {

// A router made for a case's settings. Its functions throw to fail, and only the operation that
// is called is required.
struct Target {
  std::function<void(const moer_route_args&)> route = {};  // also called with T = 0
  std::function<void(moer_workspace_args&)> workspace = {};
  std::function<std::shared_ptr<moer_gate>(const moer_gate_args&)> prepare_gate = {};
  std::function<void(moer_gate*, const moer_gate_args&)> refresh_gate = {};
  std::function<void()> synchronize = {};
  DeviceMemory memory = {};
  const moer_stream* stream = nullptr;
  const moer_thread_pool* pool = nullptr;
  std::function<void(const moer_logits_args&)> logits = {};
  std::function<void(moer_plan_size_args&)> plan_workspace = {};
  std::function<void(const moer_plan_args&)> plan = {};
  std::function<void(const moer_permute_args&)> permute = {};
  std::function<void(const moer_combine_args&)> combine = {};

  void run(const moer_route_args& args) const { route(args); }
  void run(const moer_logits_args& args) const { logits(args); }
  void run(const moer_plan_args& args) const { plan(args); }
  void run(const moer_permute_args& args) const { permute(args); }
  void run(const moer_combine_args& args) const { combine(args); }
};

// A case in a target's memory, with its gate and workspace. The target must outlive it.
template <class Args>
class CallOf {
 public:
  CallOf(CaseOf<Args> test, const Target& target);
  CallOf(const CallOf&) = delete;
  CallOf& operator=(const CallOf&) = delete;

  [[nodiscard]] const CaseOf<Args>& test() const { return test_; }
  [[nodiscard]] const Args& args() const { return args_; }
  void run() const { target_.run(args_); }

  // Puts a case with the same shapes and types in the same memory, as for replaying a graph.
  void reload(const CaseOf<Args>& test);
  // These wait for the target. judge is damage, then compare.
  [[nodiscard]] Tensors<Args> outputs() const;
  [[nodiscard]] std::string damage() const;  // to the inputs or the canaries; empty if none
  [[nodiscard]] Verdict judge() const;

 private:
  struct Placed {
    FencedBuffer buffer;
    moer_tensor view;
  };

  [[nodiscard]] Placed place(const Tensor& tensor) const;
  static constexpr bool kTakesGate = requires(Args args) { args.gate; };

  // Each does nothing for an operation that has no such part.
  void load_gate(bool zeros);
  void add_gate_and_workspace();
  void add_plan_workspace();
  [[nodiscard]] void* reserve_workspace(uint64_t size, uint64_t alignment);
  void wait() const;

  CaseOf<Args> test_;
  const Target& target_;
  std::array<std::optional<Placed>, kRows<Args>.size()> placed_;
  std::shared_ptr<moer_gate> gate_;
  std::optional<FencedBuffer> workspace_;
  Args args_;
};

using Call = CallOf<moer_route_args>;

// Runs the case once and judges the result.
template <class Args>
Verdict check(const CaseOf<Args>& test, const Target& target) {
  const CallOf<Args> call(test, target);
  call.run();
  return call.judge();
}

}  // namespace moe_router::conformance
