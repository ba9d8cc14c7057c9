// Runs a case through anything that takes moer_route_args:
//
//   const Case test = make_case(seed, {.uses = served});
//   const Verdict verdict = check(test, {.route = [&](const moer_route_args& args) { ... }});
//   if (verdict.level != Level::kIdentical) report(verdict.difference, test.describe());
#pragma once

#include <deque>

#include "driver/memory.hpp"
#include "judge/compare.hpp"

namespace moe_router::conformance {

// A router made for a case's settings. Its functions throw to fail, and only `route` is required.
struct Target {
  std::function<void(const moer_route_args&)> route = {};  // also called with T = 0
  std::function<void(moer_workspace_args&)> workspace = {};
  std::function<std::shared_ptr<moer_gate>(const moer_gate_args&)> prepare_gate = {};
  std::function<void(moer_gate*, const moer_gate_args&)> refresh_gate = {};
  std::function<void()> synchronize = {};
  DeviceMemory memory = {};
  const moer_stream* stream = nullptr;
  const moer_thread_pool* pool = nullptr;
};

// A case in a target's memory, with its gate and workspace. The target must outlive it.
class Call {
 public:
  Call(const Case& test, const Target& target);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const moer_route_args& args() const { return args_; }

  // Puts a case with the same shapes and types in the same memory, as for replaying a graph.
  void reload(const Case& test);
  // These wait for the target. judge is damage, then compare.
  [[nodiscard]] Outputs outputs() const;
  [[nodiscard]] std::string damage() const;  // to the inputs or the canaries; empty if none
  [[nodiscard]] Verdict judge() const;

 private:
  struct Placed {
    const char* name;
    const Tensor* tensor;
    bool is_input;
    FencedBuffer buffer;
    moer_tensor view;
  };

  [[nodiscard]] Placed place(const char* name, const Tensor& tensor, bool is_input) const;
  void load_gate(bool zeros);
  void add_workspace();
  void wait() const;

  Case test_;
  const Target& target_;
  std::deque<Placed> placed_;  // the inputs, then the outputs, in the order of their tables
  std::shared_ptr<moer_gate> gate_;
  std::unique_ptr<FencedBuffer> workspace_;
  moer_route_args args_{};
};

// Routes the case once and judges the result.
Verdict check(const Case& test, const Target& target);

}  // namespace moe_router::conformance
