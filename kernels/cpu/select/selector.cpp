#include "cpu/select/selector.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simd {

MOER_DECLARE_PER_ISA(extern const Kernel kKernel)

namespace {

constexpr int64_t kRowUnit = 16;  // whole tiles on every instruction set

// A row costs about as much as this many logits on top of its own.
constexpr int64_t kRowOverhead = 32;

// Some tens of microseconds, so that waking a thread pays.
constexpr int64_t kMinTaskLogits = 65536;

// Enough that a worker which starts late still evens out.
constexpr int64_t kTasksPerWorker = 8;

Isa narrower(Isa isa) { return isa == Isa::kAvx512 ? Isa::kAvx2 : isa; }

const Kernel& kernel_for(const moer_routing& routing, Isa isa) {
  const Kernel& widest = *MOER_FOR_ISA(isa, kKernel);
  // A row that does not fill a vector has to be copied before it can be loaded.
  return routing.num_experts < widest.lanes ? *MOER_FOR_ISA(narrower(isa), kKernel) : widest;
}

// Merging 16 lanes takes a round more than merging 8, and a few short rows don't repay that: the
// less so the longer the lists, and the more so where every expert is scored.
int64_t rows_that_prefer_narrow(const moer_routing& routing, const Plan& plan) {
  const bool scores_all =
      plan.keyed_by == Keys::kScores || plan.weighed_by == Weights::kSoftmaxOfAll;
  const int logits = plan.list_size > 16 ? 8 * plan.list_size : scores_all ? 64 : 128;
  return std::min(logits / routing.num_experts, plan.list_size > 16 ? 4 : 1);
}

}  // namespace

Selector::Selector(const moer_routing& routing, Isa isa)
    : many_rows_(routing, kernel_for(routing, isa)),
      few_rows_(routing, kernel_for(routing, narrower(isa))),
      max_few_rows_(rows_that_prefer_narrow(routing, many_rows_.plan)),
      min_task_rows_(
          kit::round_up(kMinTaskLogits / (routing.num_experts + kRowOverhead), kRowUnit)) {}

void Selector::route(const kit::Batch& batch, const moer_thread_pool* pool, void* workspace) const {
  auto* scratch = static_cast<std::byte*>(workspace);
  if (batch.tokens < 2 * min_task_rows_ || workers_of(pool) == 1) {
    return select(batch, batch.logits, 0, batch.tokens, scratch);
  }
  const int64_t tasks = std::min(batch.tokens / min_task_rows_, workers_of(pool) * kTasksPerWorker);
  const int64_t rows = kit::round_up(kit::divide_up(batch.tokens, tasks), kRowUnit);
  parallel_for(pool, kit::divide_up(batch.tokens, rows), [&](int64_t task, int32_t worker) {
    const int64_t first = task * rows;
    select(batch, batch.logits.from_row(first), first, std::min(rows, batch.tokens - first),
           scratch + worker * scratch_size());
  });
}

}  // namespace moe_router::simd
