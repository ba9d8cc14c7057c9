// docs/routing.md, written plainly. It shares only the exact arithmetic with the backends.
#pragma once

#include <vector>

#include "cases/case.hpp"

namespace moe_router::conformance {

// The right outputs. With a gate, they follow from gate_logits.
Outputs reference(const Case& test);
// The right outputs if step 1 gave these logits.
Outputs reference(const Case& test, const Tensor& logits);

// ---- The steps, for the comparison and the generator ----

constexpr int32_t kEmpty = -1;

// Step 1 in float64, and how far from it a sum of f32 products may lie in any order.
struct GateLogit {
  double value;
  double bound;
};
std::vector<GateLogit> gate_row(const Inputs& in, int64_t row);
// gate_row for each row, rounded to f32.
Tensor gate_logits(const Inputs& in);

// Steps 2 to 4, by expert.
struct ScoredRow {
  std::vector<float> cleaned, capped, biases, scores, keys;
  bool keys_are_logits;
};
ScoredRow score_row(const Case& test, const Tensor& logits, int64_t row);

// The indices of `values`, highest first, and the lower index first among equals.
std::vector<int32_t> best_first(const std::vector<float>& values);
// Step 5: each group's experts that make its score, best first.
std::vector<std::vector<int32_t>> group_leaders(const moer_routing& routing, const ScoredRow& row);
std::vector<float> group_scores(const moer_routing& routing, const ScoredRow& row);
// Steps 5 and 6: the experts of the kept groups, best first.
std::vector<int32_t> rank_experts(const moer_routing& routing, const ScoredRow& row);

bool is_padding(const Case& test, int64_t row);
// The k logical ids of a row, given or picked; kEmpty where there is none.
std::vector<int32_t> choose(const Case& test, int64_t row, const ScoredRow& scored);
// Steps 7 to 10.
void write_row(const Case& test, int64_t row, const ScoredRow& scored,
               const std::vector<int32_t>& logical, Outputs& out);

// One element of the `packed` output.
uint32_t pack(int64_t id, float weight);

}  // namespace moe_router::conformance
