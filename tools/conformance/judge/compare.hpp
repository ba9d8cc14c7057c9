// Judges a backend's outputs.
#pragma once

#include "cases/case.hpp"
#include "judge/difference.hpp"
#include "moe_router/kit/float_mode.hpp"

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
// and the routes must follow from them. The logits of padded rows don't count. Dispatch leaves
// nothing to rounding, and experts have no reference bits: both are kIdentical or kWrong.
#define MOER_DECLARE_COMPARE(name)                               \
  Verdict compare_values(const CaseOf<moer_##name##_args>& test, \
                         const Tensors<moer_##name##_args>& got);
MOER_FOR_EACH_OPERATION(MOER_DECLARE_COMPARE)
#undef MOER_DECLARE_COMPARE

template <class Args>
Verdict compare(const CaseOf<Args>& test, const Tensors<Args>& got) {
  const kit::StandardFloatMode mode;
  const std::string gap = written_gap(got);
  return gap.empty() ? compare_values(test, got) : Verdict{Level::kWrong, gap};
}

}  // namespace moe_router::conformance
