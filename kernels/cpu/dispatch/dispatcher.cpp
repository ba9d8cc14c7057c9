// Shares permute's rows and combine's tokens out among the workers.
#include "cpu/dispatch/dispatcher.hpp"

#include "cpu/threads.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::cpu_dispatch {

MOER_DECLARE_PER_ISA(extern const Kernel kKernel)

namespace {

// Some tens of microseconds of copying, so that waking a thread pays.
constexpr int64_t kMinTaskBytes = int64_t{1} << 20;

// Enough that a worker which starts late still evens out.
constexpr int64_t kTasksPerWorker = 4;

// Rows of this size have left the cache before the experts read them, so fetching each line only to
// overwrite it would be wasted.
constexpr int64_t kPastCacheBytes = int64_t{32} << 20;

// Runs work(first, end) on ranges that cover `count` items of `bytes` each.
template <class Work>
void share_out(const moer_thread_pool* pool, int64_t count, int64_t bytes, const Work& work) {
  const int64_t workers = simd::workers_of(pool);
  if (workers == 1 || count * bytes < 2 * kMinTaskBytes) return work(0, count);
  const int64_t tasks = std::min(count * bytes / kMinTaskBytes, workers * kTasksPerWorker);
  const int64_t share = kit::divide_up(count, tasks);
  simd::parallel_for(pool, kit::divide_up(count, share), [&](int64_t task, int32_t /*worker*/) {
    work(task * share, std::min(count, (task + 1) * share));
  });
}

}  // namespace

Dispatcher::Dispatcher(simd::Isa isa) : kernel_(*MOER_FOR_ISA(isa, kKernel)) {}

void Dispatcher::permute(const moer_permute_args& args) const {
  const kit::PermuteBatch batch = kit::batch_of(args);
  const int64_t rows = batch.live_rows();
  const int64_t row_bytes = batch.columns * kit::size_of(batch.rows.dtype);
  share_out(args.pool, rows, row_bytes, [&](int64_t first, int64_t end) {
    kernel_.permute(batch, first, end, rows * row_bytes >= kPastCacheBytes);
  });
}

void Dispatcher::combine(const moer_combine_args& args) const {
  const kit::CombineBatch batch = kit::batch_of(args);
  const int64_t row_bytes = batch.columns * kit::size_of(batch.output.dtype);
  share_out(args.pool, batch.tokens, (batch.width + 1) * row_bytes,
            [&](int64_t first, int64_t end) { kernel_.combine(batch, first, end); });
}

}  // namespace moe_router::cpu_dispatch
