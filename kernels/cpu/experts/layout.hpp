// How a call is cut up, and where its parts lie in the workspace.
//
//   pass    up to kPassTokens tokens, whose slots are sorted by expert into rows
//   wave    up to kWaveRows neighbouring rows. Its intermediate results stay in cache
//   group   up to kGroupRows of a wave's rows, all of one expert
//   job     some outputs of one projection, or of gate and up together, for one group
#pragma once

#include <cstddef>

#include "cpu/gemm/gemm.hpp"

namespace moe_router::cpu_experts {

// Each pass reads the weights again, and the workspace holds one pass's totals.
constexpr int64_t kPassTokens = 4096;
constexpr int64_t kWaveRows = 2048;
// A chunk of A stays in L2.
constexpr int64_t kGroupRows = 256;

// The most outputs of one GEMM's job. Gate and up together have twice as many.
constexpr int64_t kJobOutputs = gemm::kBlockOutputs / 2;
constexpr int64_t kWideJobOutputs = gemm::kWideOutputs / 2;

// With a line more, so that rows don't meet in one set of the cache.
constexpr int64_t sums_stride(int64_t job_outputs) { return 2 * job_outputs + 16; }

struct Group {
  int32_t expert;
  int32_t first_row;  // in the wave
  int32_t rows;
};

// Byte offsets. No size falls as tokens grow.
struct Layout {
  explicit Layout(const kit::ExpertsBatch& batch);

  moer_dtype activation_dtype;
  int64_t activation_stride, hidden_stride;  // in elements

  int64_t plan_workspace;
  int64_t offsets, sorted_slots;                 // of a pass
  int64_t totals;                                // f32 [token][H]
  int64_t groups, row_tokens, row_weights;       // of a wave
  int64_t activations, expert_outputs;           // [row][I], and f32 [row][H]
  int64_t workers, worker_size, worker_scratch;  // each has its sums, then the GEMM's scratch
  int64_t size = 0;
};

}  // namespace moe_router::cpu_experts
