// Input as real models give it, for benchmarks, the command and tests of a given shape.
// generate.hpp makes the hard cases.
#pragma once

#include "cases/case.hpp"
#include "cases/random.hpp"

namespace moe_router::conformance {

struct TypicalShape {
  int64_t tokens;
  moer_dtype dtype = MOER_BF16;  // of the logits or the hidden states
  int64_t hidden_size = 0;       // 0 for logits
  moer_dtype weight_dtype = 0;   // of the gate; 0 for `dtype`
  bool gate_bias = false;
  int64_t gap = 0;  // unused elements between rows
};

// The tensor, to be placed as an engine's allocator would place it.
Tensor aligned(Tensor tensor);

// The same, filled with N(mean, deviation).
Tensor normal(Random& random, Tensor tensor, float deviation = 1, float mean = 0);

// k of E experts, with every other setting at its default.
moer_routing plain_routing(int experts, int top_k, moer_scoring_func scoring_func);

// Adds rows of N(0, 1) and whatever else the case needs and lacks: a correction bias of N(0, 0.05),
// a gate that gives logits of N(0, 1), and token ids for a token table.
void add_typical_inputs(Case& test, const TypicalShape& shape);

// Adds an output, in the shape that the contract gives it, and by default in the first of its
// types. Counts start at zero.
void add_output(Case& test, RowOf<moer_route_args> row, int64_t gap = 0, moer_dtype dtype = 0);

// Those inputs, with weights and ids as the outputs.
Case typical_case(uint64_t seed, const moer_routing& routing, const TypicalShape& shape);

}  // namespace moe_router::conformance
