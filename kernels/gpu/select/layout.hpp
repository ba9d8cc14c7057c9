// How a warp holds its token's keys. Expert e belongs to lane e % kWidth; with 32 lanes:
//
//              lane 0   lane 1   ...   lane 31
//   keys[0]       0        1             31        in each lane's registers, or in shared memory
//   keys[1]      32       33             63        for the general kernel
//     ...
//
// Picking moves the winners across the lanes, so that slot s belongs to lane s % kWidth:
//
//   ids[0]      best     2nd     ...    32nd
//
// To score groups, the register kernels pass their keys through shared memory, and neighbouring
// lanes share a group. With 256 experts in 8 groups:
//
//   lanes       0 1 2 3        4 5 6 7       ...
//   experts     0 to 31        32 to 63      ...   8 neighbours for each lane
#pragma once

#include "gpu/block.hpp"
#include "gpu/divisor.hpp"

namespace moe_router::simt {

// What a kernel assumes at compile time. A launch of few tokens takes as long as one warp's
// instructions, so the two commonest kinds of call get kernels without the branches that they never
// take. Both need experts that exactly fill the lanes' registers.
enum class Kind {
  kAny,
  kBiasedSigmoid,
  kRenormalizedSoftmax,
};

// In place of a count of keys per lane: the general kernel, whose keys are in shared memory.
constexpr int kGeneral = 0;

// Where the general kernel keeps a key. A gap after every 32 avoids bank conflicts between groups.
MOER_INLINE int scratch_index(int expert) {
  return expert + static_cast<int>(static_cast<unsigned>(expert) / 32);
}

// A register kernel's scratch, which is a warp's part of shared memory, in words:
//
//   | candidates: 2 * kWidth of 64 bits | ids: kWidth | keys: one per expert | logits |
//
// Only a call with a gate has the logits here, and it keeps the bias in the keys' place until they
// are made. Scores replace the keys in the end.
MOER_INLINE constexpr int ids_offset(int width) { return 4 * width; }
MOER_INLINE constexpr int keys_offset(int width) { return 5 * width; }
MOER_INLINE constexpr int logits_offset(int width, int keys) { return (5 + keys) * width; }

struct SelectLayout {
  int32_t keys_per_lane;  // of the kernel for Kind::kAny
  int32_t scratch_words;
  int32_t group_size;  // 0 where groups cannot change the picks
  Divisor group_divisor;
  int32_t group_lanes_log2;     // of the lanes that share a group
  int32_t group_keys_per_lane;  // how many of the group's keys each of them reads
  bool keys_are_scores;         // kit::keys_are_scores
  bool ratio_terms;             // kit::weighs_ratio_terms
};

}  // namespace moe_router::simt
