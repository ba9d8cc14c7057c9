// docs/routing.md, written plainly. It shares only the exact arithmetic with the backends.
#pragma once

#include <vector>

#include "reference/gate.hpp"

namespace moe_router::conformance {

// The right outputs. With a gate, they follow from exact_logits.
Outputs reference(const Case& test);
// The right outputs if the gate gave these logits.
Outputs reference(const Case& test, const Tensor& logits);

// ---- The steps, for the comparison and the generator ----

constexpr int32_t kEmpty = -1;

// Clean, score and key, by expert.
struct ScoredRow {
  std::vector<float> cleaned, capped, biases, scores, keys;
  std::vector<float> shared;  // the capped logits of the shared experts, if they have any
  bool keys_are_logits;       // no score is part of them, so they are the same on any backend
};
// The row of correction_bias that a token takes.
int64_t bias_row(const Case& test, int64_t row);
ScoredRow score_row(const Case& test, const Tensor& logits, int64_t row);

// The indices of `values`, highest first, and the lower index first among equals.
std::vector<int32_t> best_first(const std::vector<float>& values);
// Each group's experts that make its score, best first.
std::vector<std::vector<int32_t>> group_leaders(const moer_routing& routing, const ScoredRow& row);
std::vector<float> group_scores(const moer_routing& routing, const ScoredRow& row);
// The experts of the kept groups, best first.
std::vector<int32_t> rank_experts(const moer_routing& routing, const ScoredRow& row);

bool is_padding(const Case& test, int64_t row);
bool ids_are_given(const Case& test, int64_t row);
// The k logical ids of a row, given or picked; kEmpty where there is none.
std::vector<int32_t> choose(const Case& test, int64_t row, const ScoredRow& scored);
// The weights of those k slots and then of the n shared ones, before any slot is emptied.
std::vector<float> weigh(const Case& test, const ScoredRow& row, const std::vector<int32_t>& ids);
// Weighs, places, pads and maps.
void write_row(const Case& test, int64_t row, const ScoredRow& scored,
               const std::vector<int32_t>& logical, Outputs& out);

// One element of the `packed` output.
uint32_t pack(int64_t id, float weight);

}  // namespace moe_router::conformance
