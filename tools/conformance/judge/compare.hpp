// Judges a backend's outputs.
#pragma once

#include "cases/case.hpp"

namespace moe_router::conformance {

enum class Level {
  kWrong,
  kRight,      // within tolerance, with the same ids wherever rounding decides nothing
  kIdentical,  // the reference's bits
};

struct Verdict {
  Level level;
  std::string difference;  // the first one found; empty for kIdentical
};

// With a gate, emitted logits must lie within gate_row's bound, or with exact_gate be exact_logits,
// and the routes must follow from them. The logits of padded rows don't count.
Verdict compare(const Case& test, const Outputs& got);
Verdict compare(const LogitsCase& test, const Tensors<moer_logits_args>& got);

// Dispatch leaves nothing to rounding: it is identical or wrong.
Verdict compare(const PlanCase& test, const Plan& got);
Verdict compare(const PermuteCase& test, const Tensors<moer_permute_args>& got);
Verdict compare(const CombineCase& test, const Tensors<moer_combine_args>& got);

}  // namespace moe_router::conformance
