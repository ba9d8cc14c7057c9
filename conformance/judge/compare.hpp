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

// With a gate, emitted logits must lie within gate_row's bound, and the routes must follow from
// them.
Verdict compare(const Case& test, const Outputs& got);

}  // namespace moe_router::conformance
