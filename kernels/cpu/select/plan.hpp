// What the selection kernel works out from the settings once, at create.
#pragma once

#include <cstddef>

#include "moe_router/kit/batch.hpp"

namespace moe_router::simd {

constexpr size_t kScratchAlignment = 64;

// Up to here groups are ranked by comparing all pairs.
constexpr int kMaxCountedGroups = 64;

// Vectors may reach this many elements past a row in scratch.
constexpr int kRowSlack = 64;

// position * group_size_inverse >> kInverseBits is position / group_size, as both are below 2^12.
constexpr int kInverseBits = 24;

struct Plan {
  Plan(const moer_routing& routing, int lanes);

  int list_size;      // top_k, rounded up to a power of two
  bool drops_groups;  // whether any group is left out
  int group_size;
  uint32_t group_size_inverse;
  int candidates;       // experts in the kept groups
  int padded;           // candidates, rounded up to whole lists of vectors
  int key_stride;       // from one row's candidate keys to the next's
  int row_stride;       // the same for all experts' keys, before groups are dropped
  int group_stride;     // and for the groups' keys
  bool sums_all;        // whether weights need the softmax over all experts
  bool counts_locally;  // whether expert_load is small enough to count in scratch

  // Byte offsets into a worker's scratch.
  size_t bias, row, scores, all_keys, group_keys, group_order, group_shifts, keys, load;
  size_t scratch_size;
};

// Routes rows `first` to `first + count - 1`, whose logits are rows 0 and up of `logits`.
using SelectRows = void(const Plan& plan, const kit::Batch& batch, const kit::View& logits,
                        int64_t first, int64_t count, std::byte* scratch);

struct Kernel {
  int lanes;
  SelectRows* (*for_list_size)(int list_size);
};

}  // namespace moe_router::simd
