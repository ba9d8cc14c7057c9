// What the selection kernel works out from the settings once, at create.
#pragma once

#include <cstddef>

#include "moe_router/kit/batch.hpp"

namespace moe_router::simd {

constexpr size_t kScratchAlignment = 64;

// Up to here groups are ranked by comparing all pairs.
constexpr int kMaxCountedGroups = 64;

struct Plan {
  Plan(const moer_routing& routing, int lanes);

  int list_size;      // top_k, rounded up to a power of two
  bool drops_groups;  // whether step 5 can rule anything out
  int group_size;
  int candidates;       // experts that step 6 chooses from
  int padded;           // candidates, rounded up to whole lists of vectors
  int key_stride;       // from one row's candidate keys to the next's
  bool sums_all;        // whether weights need the softmax over all experts
  bool counts_locally;  // whether scratch has room to count expert_load

  // Byte offsets into a worker's scratch.
  size_t bias, row, row_keys, group_keys, group_order, group_shifts, keys, load;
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
