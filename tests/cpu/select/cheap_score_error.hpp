// Measures the screen's cheap scores against the exact arithmetic, on each instruction set.
#pragma once

#include "cpu/isa.hpp"

namespace moe_router::simd {

// The floats whose bits are first, first + step and so on, up to `last`.
struct FloatRun {
  uint32_t first;
  uint32_t last;
  uint32_t step;
};

// The largest error on the run, as a share of the stated bound; infinite for a NaN.
MOER_DECLARE_PER_ISA(float cheap_score_error(moer_scoring_func scoring_func, FloatRun run))

}  // namespace moe_router::simd
