// The cases and checks that the stand-in and the GPU plugins share. They need no test framework,
// so that scripts/gpu-check can use them; a failed check throws.
#pragma once

#include <vector>

#include "cases/generate.hpp"
#include "driver/plugin_target.hpp"
#include "moe_router/kit/backend.hpp"

namespace moe_router::test {

using conformance::Case;

constexpr moer_uses kEveryUseButTheGate =
    kit::kAllUses & ~(MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT);

struct GateShape {
  int64_t tokens, hidden_size;
  moer_dtype hidden_dtype, weight_dtype;
};

// Records what its argument queues in a graph, and gives a function that replays it.
using Recorder = std::function<std::function<void()>(const std::function<void()>&)>;

// A plugin's table with the options and the stream to create it with.
struct Subject {
  const moer_plugin& plugin;
  conformance::BackendOptions options = {};
  const moer_stream* stream = nullptr;

  [[nodiscard]] conformance::Target target(const Case& test) const {
    return conformance::plugin_target(plugin, test, options, stream);
  }
  void check(const Case& test) const;
  // Cases from the whole of the limits, with every optional tensor.
  void check_random(int count, int64_t max_logits) const;
  // Plain and hard logits for each of settings_for_each_kernel.
  void check_each_kernel(int width) const;
  // Each type of hidden states with each type of weight, at aligned and odd sizes.
  void check_gate_types() const;
  // Replays one recorded call with other hidden states, weights, biases and counts of tokens.
  void check_replay(const moer_routing& routing, const GateShape& shape,
                    const Recorder& record) const;
  // Threads route at once through one router and one gate.
  void check_threads() const;

  [[nodiscard]] uint64_t workspace_size(const Case& test, int64_t max_tokens) const;
  // The error that creating it gives, or nothing.
  [[nodiscard]] std::string refusal() const;
};

const moer_plugin& open_plugin(const std::string& path);

inline bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

void require_identical(const conformance::Verdict& verdict, const Case& test);

// Renormalized, with a correction bias unless it is softmax. Half of the groups are kept.
moer_routing settings(int experts, int top_k, moer_scoring_func scoring_func, int groups = 1);

// Settings that between them take every kernel at this warp width, with and without groups.
std::vector<moer_routing> settings_for_each_kernel(int width);

// Dense N(0, 1) logits of `dtype`, and an f32 bias if the settings have one.
Case plain_case(uint64_t seed, const moer_routing& routing, int64_t tokens, moer_dtype dtype);

// The same through a gate with a bias, with the logits output and a count of valid tokens.
Case gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape);

}  // namespace moe_router::test
