// The plan is a stable counting sort. Each task takes one range of slots, and has its own counters:
//
//   slots    | task 0 | task 1 | ...
//   counters   [task][expert], with the empty slots as expert L
//   rows     | expert 0: task 0, task 1, ..., padding | expert 1: task 0, ... | tail
//
// The scan between counting and scattering turns each counter into its task's first row.
#include <algorithm>
#include <cwchar>
#include <utility>

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/threads.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::cpu_dispatch {
namespace {

constexpr int64_t kCacheLine = 64;

// Neighbouring slots count in different copies of the counters, so that an expert which takes every
// slot does not make one long chain of dependent increments.
constexpr int kCopies = 4;

// Slots whose loads go before their stores. One at a time is up to 2.5 times slower on Zen 3.
constexpr int kUnroll = 8;

// Some tens of microseconds, so that waking a thread twice pays.
constexpr int64_t kMinTaskSlots = 65536;

// The scan is serial, and its length is tasks times experts.
constexpr int64_t kMaxTasks = 32;

int64_t tasks_for(int64_t slots, const moer_thread_pool* pool) {
  return std::clamp<int64_t>(slots / kMinTaskSlots, 1, std::min(simd::workers_of(pool), kMaxTasks));
}

int64_t counters_per_copy(int64_t num_experts) {
  return kit::round_up(num_experts + 1, kCacheLine / sizeof(int32_t));
}

void fill(const kit::View& vector, int64_t first, int64_t end, int32_t value) {
  static_assert(sizeof(wchar_t) == sizeof(value));
  if (vector.stride == 1 && end - first > kUnroll) {
    // The C library has it for each vector width.
    std::wmemset(vector.row<wchar_t>(first), value, end - first);
  } else {
    for (int64_t i = first; i < end; ++i) *vector.row<int32_t>(i) = value;
  }
}

// Slots that are contiguous in both ids and slot_rows.
struct Stretch {
  int64_t token, column;
  int32_t first_slot, length;
};

// Finds a slot's counter from its id.
template <class ExpertOf>
struct RunOf {
  ExpertOf expert_of;  // any number outside 0..L-1 for an empty slot
  int32_t num_experts;

  // The expert, or L. As unsigned, a negative number is past every expert too.
  MOER_INLINE size_t operator()(auto id) const {
    return std::min<std::make_unsigned_t<decltype(expert_of(id))>>(expert_of(id), num_experts);
  }
};

template <class Id, class ExpertOf>
class Planner {
 public:
  Planner(const kit::PlanBatch& batch, const moer_plan_args& args, ExpertOf expert_of)
      : batch_(batch),
        run_of_{expert_of, batch.num_experts},
        tasks_(tasks_for(batch.slots, args.pool)),
        copy_size_(counters_per_copy(batch.num_experts)),
        workspace_(static_cast<int32_t*>(args.workspace)) {}

  void run(const moer_thread_pool* pool) const {
    simd::parallel_for(pool, tasks_, [&](int64_t task, int32_t /*worker*/) { count(task); });
    const bool any_empty = scan();
    if (!batch_.sorted_slots && !batch_.slot_rows) return;
    const bool plain =
        !any_empty && batch_.slot_rows && batch_.sorted_slots && batch_.sorted_slots.stride == 1;
    simd::parallel_for(pool, tasks_, [&](int64_t task, int32_t /*worker*/) {
      for_stretches(task, [&](const Stretch& stretch) {
        plain ? scatter<true>(stretch, counters(task)) : scatter<false>(stretch, counters(task));
      });
    });
  }

 private:
  [[nodiscard]] int32_t* counters(int64_t task) const {
    return workspace_ + task * kCopies * copy_size_;
  }
  [[nodiscard]] const Id* ids_of(const Stretch& stretch) const {
    return batch_.ids.row<Id>(stretch.token) + stretch.column;
  }

  template <class Visit>
  void for_stretches(int64_t task, const Visit& visit) const {
    const auto has_gaps = [&](const kit::View& matrix) {
      return matrix && matrix.stride != batch_.width;
    };
    const int64_t width =
        has_gaps(batch_.ids) || has_gaps(batch_.slot_rows) ? batch_.width : batch_.slots;
    const auto end = static_cast<int32_t>(batch_.slots * (task + 1) / tasks_);
    auto slot = static_cast<int32_t>(batch_.slots * task / tasks_);
    if (slot == end) return;
    for (int64_t token = slot / width, column = slot % width; slot < end; ++token, column = 0) {
      const auto length = static_cast<int32_t>(std::min<int64_t>(width - column, end - slot));
      visit(Stretch{token, column, slot, length});
      slot += length;
    }
  }

  void count(int64_t task) const {
    // Clearing and summing the copies pays only for more slots than counters.
    const int copies = batch_.slots > kCopies * copy_size_ ? kCopies : 1;
    int32_t* counter = counters(task);
    std::fill_n(counter, copies * copy_size_, 0);
    const int64_t apart = copies == 1 ? 0 : copy_size_;
    for_stretches(task, [&](const Stretch& stretch) {
      const Id* ids = ids_of(stretch);
      const auto run_of = run_of_;
      const int64_t length = stretch.length;
      int64_t i = 0;
      for (; i + kUnroll <= length; i += kUnroll) {
        size_t runs[kUnroll];
        for (int j = 0; j < kUnroll; ++j) runs[j] = run_of(ids[i + j]);
        for (int j = 0; j < kUnroll; ++j) ++(counter + j % kCopies * apart)[runs[j]];
      }
      for (; i < length; ++i) ++counter[run_of(ids[i])];
    });
    for (int copy = 1; copy < copies; ++copy) {
      for (int64_t run = 0; run < copy_size_; ++run) counter[run] += counter[copy * apart + run];
    }
  }

  // Points each task's counter of `run` at its first row. Returns the row after the run's last
  // slot.
  [[nodiscard]] int32_t place_tasks(int run, int32_t row) const {
    for (int64_t task = 0; task < tasks_; ++task) row += std::exchange(counters(task)[run], row);
    return row;
  }

  // Pads a run that has slots, labels its blocks, and returns where the next one starts.
  [[nodiscard]] int32_t close_run(int32_t expert, int32_t first, int32_t end) const {
    const int32_t size = batch_.block_size;
    const int32_t first_block = size == 1 ? first : first / size;
    const int32_t end_block = size == 1 ? end : (end - 1) / size + 1;
    if (batch_.sorted_slots) fill(batch_.sorted_slots, end, end_block * size, batch_.slots);
    if (batch_.block_experts) fill(batch_.block_experts, first_block, end_block, expert);
    return end_block * size;
  }

  // Writes every output but the rows that hold slots. Returns whether any slot is empty.
  [[nodiscard]] bool scan() const {
    // Slots that are left out get rows below 0.
    int32_t row = place_tasks(batch_.num_experts, batch_.empty_first ? 0 : INT32_MIN);
    const bool any_empty = row != 0 && row != INT32_MIN;
    row = row > 0 ? close_run(kit::kNoExpert, 0, row) : 0;
    if (batch_.num_empty_blocks) *batch_.num_empty_blocks.row<int32_t>(0) = row / batch_.block_size;
    const kit::View counts = batch_.counts;
    const kit::View offsets = batch_.offsets;
    const int experts = batch_.num_experts;
    for (int expert = 0; expert < experts; ++expert) {
      const int32_t end = place_tasks(expert, row);
      if (counts) *counts.row<int32_t>(expert) = end - row;
      if (offsets) *offsets.row<int32_t>(expert) = row;
      if (end > row) row = close_run(expert, row, end);
    }
    if (offsets) *offsets.row<int32_t>(experts) = row;
    if (batch_.num_padded) *batch_.num_padded.row<int32_t>(0) = row;
    if (batch_.sorted_slots) fill(batch_.sorted_slots, row, batch_.num_rows, batch_.slots);
    if (batch_.block_experts) {
      fill(batch_.block_experts, row / batch_.block_size, batch_.num_blocks, kit::kNoExpert);
    }
    return any_empty;
  }

  // Gives kCount slots their rows, from the stretch's slot `at` on. kPlain: both outputs are there,
  // sorted_slots has no stride, and no slot is empty.
  template <bool kPlain, int kCount>
  MOER_INLINE void scatter_some(const Stretch stretch, int32_t at, RunOf<ExpertOf> run_of,
                                int32_t* next_row) const {
    const Id* ids = ids_of(stretch) + at;
    size_t runs[kCount];
    int32_t rows[kCount];
    for (int i = 0; i < kCount; ++i) runs[i] = kPlain ? run_of.expert_of(ids[i]) : run_of(ids[i]);
    if (std::all_of(runs, runs + kCount, [&](size_t run) { return run == runs[0]; })) {
      // One addition, where each increment would wait for the one before.
      const int32_t first = std::exchange(next_row[runs[0]], next_row[runs[0]] + kCount);
      for (int i = 0; i < kCount; ++i) rows[i] = first + i;
    } else {
      for (int i = 0; i < kCount; ++i) rows[i] = next_row[runs[i]]++;
    }

    if (kPlain || batch_.slot_rows) {
      int32_t* to = batch_.slot_rows.row<int32_t>(stretch.token) + stretch.column + at;
      for (int i = 0; i < kCount; ++i) to[i] = kPlain ? rows[i] : std::max(rows[i], -1);
    }
    const kit::View sorted = batch_.sorted_slots;
    const int32_t slot = stretch.first_slot + at;
    if constexpr (kPlain) {
      for (int i = 0; i < kCount; ++i) sorted.row<int32_t>(0)[rows[i]] = slot + i;
    } else if (sorted) {
      // Which slots are empty is unpredictable, so their stores go to `unused` without a branch.
      int32_t unused = 0;
      for (int i = 0; i < kCount; ++i) {
        int32_t* const places[] = {sorted.row<int32_t>(std::max(rows[i], 0)), &unused};
        *places[rows[i] < 0 ? 1 : 0] = slot + i;
      }
    }
  }

  template <bool kPlain>
  void scatter(const Stretch stretch, int32_t* next_row) const {
    const auto run_of = run_of_;
    int32_t at = 0;
    for (; stretch.length - at >= kUnroll; at += kUnroll) {
      scatter_some<kPlain, kUnroll>(stretch, at, run_of, next_row);
    }
    for (; at < stretch.length; ++at) scatter_some<kPlain, 1>(stretch, at, run_of, next_row);
  }

  const kit::PlanBatch& batch_;
  RunOf<ExpertOf> run_of_;
  int64_t tasks_;
  int64_t copy_size_;
  int32_t* workspace_;
};

template <class Id>
void plan_ids(const kit::PlanBatch& batch, const moer_plan_args& args) {
  const auto run = [&](auto expert_of) {
    Planner<Id, decltype(expert_of)>(batch, args, expert_of).run(args.pool);
  };
  if (batch.map_size < 0) return run([](Id id) { return id; });
  run([&batch](Id id) { return batch.expert_for(id); });
}

}  // namespace

kit::WorkspaceNeed Dispatcher::plan_workspace(const moer_plan_size_args& args) {
  const int64_t counters =
      tasks_for(args.num_slots, args.pool) * kCopies * counters_per_copy(args.num_experts);
  return {counters * sizeof(int32_t), kCacheLine};
}

void Dispatcher::plan(const moer_plan_args& args) {
  const kit::PlanBatch batch = kit::batch_of(args);
  batch.ids.dtype == MOER_I32 ? plan_ids<int32_t>(batch, args) : plan_ids<int64_t>(batch, args);
}

}  // namespace moe_router::cpu_dispatch
