// What the selection kernel works out from the settings once, at create.
#pragma once

#include <array>
#include <cstddef>

#include "moe_router/kit/batch.hpp"

namespace moe_router::simd {

constexpr size_t kScratchAlignment = 64;

// Vectors may reach this many elements past a row in scratch.
constexpr int kRowSlack = 64;

// position * group_size_inverse >> kInverseBits is position / group_size, as both are below 2^12.
constexpr int kInverseBits = 24;

// Up to this list size, a tile of a few rows is ranked without leaving the registers.
constexpr int kMaxRegisterList = 8;

// Up to this many rows, a tile keeps its exact scores: it has no other work to hide an exp behind.
constexpr int kMaxKeptScoreRows = 4;

// How many keys each lane keeps: at first, then after each round that halves a row's lanes.
// Each is a power of two, and the same as the one before or twice that.
using Depths = std::array<int, 5>;

// What the picks are the highest of.
enum class Keys { kLogits, kBiasedLogits, kScores };

// Where the weights come from.
enum class Weights {
  kScores,          // each pick's own score
  kSoftmaxOfPicks,  // which is renormalized already
  kSoftmaxOfAll,
  kRatios,  // terms that depend on the row: for an epsilon of 0, or with joint shared experts
  kSparseMixer,
};

struct Plan {
  Plan(const moer_routing& routing, int lanes);

  Keys keyed_by;
  Weights weighed_by;
  int list_size;      // top_k, rounded up to a power of two
  bool drops_groups;  // whether leaving groups out can change the picks
  int group_size;
  uint32_t group_size_inverse;
  int candidates;         // experts in the kept groups
  Depths exact_depths;    // enough for any row
  Depths screen_depths;   // enough for all but a few rows in a hundred
  int shortlist;          // experts that the screen scores exactly
  int min_screened_rows;  // with fewer rows in a tile, the screen costs more than it saves
  int padded;             // candidates, rounded up to whole lists of vectors
  int32_t tag_bits;       // the low bits that hold any position below `padded`
  int key_stride;         // from one row's candidate keys to the next's
  int row_stride;         // the same for all experts' keys, before groups are dropped
  int group_stride;       // and for the groups' keys
  bool counts_locally;    // whether expert_load is small enough to count in scratch

  // Byte offsets into a worker's scratch. Whatever grows with top_k is there, not on the stack.
  size_t bias, other_bias, screen_bias, row, scores, all_keys, group_keys, kept_groups, keys;
  size_t lane_lists, row_lists, slots, terms, picks, load;
  size_t scratch_size = 0;

 private:
  void lay_out_scratch(const moer_routing& routing, int lanes);
};

// Routes rows `first` to `first + count - 1`, whose logits are rows 0 and up of `logits`.
using SelectRows = void(const Plan& plan, const kit::Batch& batch, const kit::View& logits,
                        int64_t first, int64_t count, std::byte* scratch);

struct Kernel {
  int lanes;
  SelectRows* select_rows;
};

// Replaces the logical ids of `count` rows, `stride` apart, with physical ones.
void place(const kit::Batch& batch, const int64_t* tokens, int count, int32_t* ids, int stride);

}  // namespace moe_router::simd
