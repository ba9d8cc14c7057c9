// What follows the experts' GEMMs, compiled once per instruction set.
#pragma once

#include "moe_router/kit/experts_batch.hpp"

namespace moe_router::cpu_experts {

// Each function works on one row. All but `store` go on to a whole number of vectors, so their
// rows are padded.
struct Epilogue {
  // sums = sums * factor + bias
  void (*scale_and_shift)(float* sums, int64_t count, float factor, const float* bias);
  // Separates `count` pairs.
  void (*deinterleave)(const float* pairs, int64_t count, float* even, float* odd);
  // `gate` may be null. `to` is f32 or bf16.
  void (*activate)(const kit::Activation& activation, const float* gate, const float* up,
                   int64_t count, const kit::View& to);
  // total += weight * row
  void (*accumulate)(float* total, const float* row, int64_t count, float weight);
  void (*store)(const float* total, int64_t count, const kit::View& to);
};

}  // namespace moe_router::cpu_experts
