// Builds a call in a backend's memory, for tests, benchmarks and the command:
//
//   const Case test = make_case(seed, {.uses = served});
//   const Verdict verdict = check(test, plugin_target(plugin, test));
//   if (verdict.level != Level::kIdentical) report(verdict.difference, test.describe());
#pragma once

#include <optional>

#include "driver/memory.hpp"
#include "judge/compare.hpp"
#include "moe_router/kit/backend.hpp"

namespace moe_router::conformance {

// A router made for a case's settings. Its functions throw to fail, and only the operation that
// is called is required.
struct Target {
  // A function for each operation, such as `route`, which is also called with T = 0.
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define MOER_MEMBERS(name)                                                 \
  std::function<void(const moer_##name##_args&)> name = {};                \
  auto& function_for(const moer_##name##_args& /*blank*/) { return name; } \
  void run(const moer_##name##_args& args) const { name(args); }
  // NOLINTEND(bugprone-macro-parentheses)
  MOER_FOR_EACH_OPERATION(MOER_MEMBERS)
#undef MOER_MEMBERS

  std::function<void(moer_workspace_args&)> workspace = {};
  std::function<void(moer_plan_size_args&)> plan_workspace = {};
  std::function<void(moer_call_workspace_args&)> call_workspace = {};
  std::function<std::shared_ptr<moer_gate>(const moer_gate_args&)> prepare_gate = {};
  std::function<void(moer_gate*, const moer_gate_args&)> refresh_gate = {};
  std::function<void()> synchronize = {};
  DeviceMemory memory = {};
  const moer_stream* stream = nullptr;
  const moer_thread_pool* pool = nullptr;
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

  // Puts the tensors of a case with the same shapes and types in the same memory, as for replaying
  // a graph.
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

  struct PlacedProjection {
    std::vector<FencedBuffer> buffers;  // for each part
    moer_projection view;
  };

  [[nodiscard]] Placed place(const Tensor& tensor) const;
  [[nodiscard]] PlacedProjection place(const Projection& projection) const;

  // Each does nothing for an operation that has no such part.
  void load_gate(bool zeros);
  void add_projections();
  void add_workspace();
  [[nodiscard]] kit::WorkspaceNeed ask_workspace() const;
  void wait() const;

  CaseOf<Args> test_;
  const Target& target_;
  std::array<std::optional<Placed>, kRows<Args>.size()> placed_;
  std::vector<PlacedProjection> projections_;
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
