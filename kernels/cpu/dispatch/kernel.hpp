// The vector code of permute and combine. Each function works on one range, on the calling thread.
#pragma once

#include "moe_router/kit/dispatch_batch.hpp"

namespace moe_router::cpu_dispatch {

struct Kernel {
  // Rows `first` to `end` - 1. With `past_cache` they are written with non-temporal stores.
  void (*permute)(const kit::PermuteBatch& batch, int64_t first, int64_t end, bool past_cache);
  // Tokens `first` to `end` - 1.
  void (*combine)(const kit::CombineBatch& batch, int64_t first, int64_t end);
};

}  // namespace moe_router::cpu_dispatch
