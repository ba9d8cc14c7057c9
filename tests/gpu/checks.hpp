// The checks that the stand-in and the GPU plugins share. They need no test framework, so that
// scripts/gpu-check can use them; a failed check throws.
#pragma once

#include "gpu/cases.hpp"
#include "support/subject.hpp"

namespace moe_router::test {

// Records what its argument queues in a graph, and gives a function that replays it.
using Recorder = std::function<std::function<void()>(const std::function<void()>&)>;

// Cases from the whole of the limits, with every optional tensor and setting.
void check_random(const Subject& subject, int count, int64_t max_logits);
// Plain and hard logits for each of settings_for_each_kernel.
void check_each_kernel(const Subject& subject, int width);
// Each type of hidden states with each type of weight, at aligned and odd sizes.
void check_gate_types(const Subject& subject);
// The exact gate at each size where its kernel, its loads or its split into parts changes.
void check_exact_gate(const Subject& subject);
// Seeded cases of plan, permute and combine.
void check_random_dispatch(const Subject& subject, int count, int64_t max_elements);
// permute and combine on each type, by vectors and by elements, with one and several rounds of
// slots.
void check_dispatch_types(const Subject& subject);
// Plans at each size where their kernel, launches or tiles change, and with one expert alone.
void check_plan_sizes(const Subject& subject);
// Replays a recorded plan, permute and combine with other ids.
void check_dispatch_replay(const Subject& subject, const Recorder& record);
// Replays one recorded call with other hidden states, weights, biases and counts of tokens.
void check_replay(const Subject& subject, const moer_routing& routing, const GateShape& shape,
                  const Recorder& record);
// Threads route at once through one router and one gate.
void check_threads(const Subject& subject);
// Probing leaves `experts` out, and creating a router for it is refused by that name.
void check_experts_refused(const Subject& subject);

uint64_t workspace_size(const Subject& subject, const Case& test, int64_t max_tokens);

}  // namespace moe_router::test
