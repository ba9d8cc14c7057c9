// Selection on a CPU, from logits to the caller's outputs, for both CPU backends.
#pragma once

#include <algorithm>

#include "cpu/isa.hpp"
#include "cpu/select/plan.hpp"
#include "cpu/threads.hpp"

namespace moe_router::simd {

class Selector {
 public:
  Selector(const moer_routing& routing, Isa isa);

  // Bytes that one worker needs: a multiple of kScratchAlignment, and aligned to it.
  [[nodiscard]] size_t scratch_size() const {
    return std::max(many_rows_.plan.scratch_size, few_rows_.plan.scratch_size);
  }

  // Routes rows `first` to `first + count - 1` on this thread, from rows 0 and up of `logits`.
  // It is quickest on a multiple of 16 rows.
  void select(const kit::Batch& batch, const kit::View& logits, int64_t first, int64_t count,
              std::byte* scratch) const {
    const Variant& variant = count <= max_few_rows_ ? few_rows_ : many_rows_;
    variant.select_rows(variant.plan, batch, logits, first, count, scratch);
  }

  // Routes a whole batch from batch.logits, sharing large ones out among the pool's workers.
  void route(const kit::Batch& batch, const moer_thread_pool* pool, void* workspace) const;

  [[nodiscard]] kit::WorkspaceNeed workspace(int64_t max_tokens,
                                             const moer_thread_pool* pool) const {
    const int64_t workers = max_tokens < 2 * min_task_rows_ ? 1 : workers_of(pool);
    return {workers * scratch_size(), kScratchAlignment};
  }

 private:
  struct Variant {
    Variant(const moer_routing& routing, const Kernel& kernel)
        : plan(routing, kernel.lanes), select_rows(kernel.select_rows) {}

    Plan plan;
    SelectRows* select_rows;
  };

  Variant many_rows_;
  Variant few_rows_;
  int64_t max_few_rows_;
  int64_t min_task_rows_;
};

}  // namespace moe_router::simd
