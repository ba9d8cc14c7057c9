// The plan is a stable counting sort. The slots are cut into parts, each with its own counters:
//
//   slots    | part 0 | part 1 | part 2 | ...         a task takes kPartsPerTask of them in turns
//   counters   [part][run]                            run 0 is the empty slots, run e + 1 expert e
//   rows     | run 1: part 0, part 1, ..., padding | run 2: part 0, ... | tail
//
// The scan turns each counter into the first row of its part within its run. Taking parts in turns
// keeps an expert that has every slot from making one long chain of dependent increments.
#include <algorithm>
#include <utility>

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/threads.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::cpu_dispatch {
namespace {

using Run = uint16_t;
static_assert(MOER_MAX_PLAN_EXPERTS < UINT16_MAX);

constexpr int kPartsPerTask = 4;
constexpr int64_t kCacheLine = 64;

// Some tens of microseconds, so that waking a thread twice pays.
constexpr int64_t kMinTaskSlots = 65536;

// The scan is serial, and its length is parts times runs.
constexpr int64_t kMaxTasks = 16;

// How the slots are cut, and where each array of the workspace lies. No size falls as slots grow.
struct Layout {
  Layout(int64_t slots, int64_t num_experts, const moer_thread_pool* pool)
      : tasks(std::clamp<int64_t>(slots / kMinTaskSlots, 1, std::min(simd::workers_of(pool), kMaxTasks))),
        // More counters than slots would cost more to clear and scan than they save.
        parts(tasks == 1 && slots < kPartsPerTask * (num_experts + 1) ? 1 : tasks * kPartsPerTask),
        counter_stride(kit::round_up(num_experts + 1, kCacheLine / sizeof(int32_t))),
        rows_at(parts * counter_stride * int64_t{sizeof(int32_t)}),
        runs_at(rows_at + slots * int64_t{sizeof(int32_t)}),
        size(runs_at + slots * int64_t{sizeof(Run)}) {}

  int64_t tasks, parts, counter_stride;
  int64_t rows_at, runs_at, size;  // in bytes
};

void fill(const kit::View& vector, int64_t first, int64_t end, int32_t value) {
  if (vector.stride == 1) {
    std::fill(vector.row<int32_t>(first), vector.row<int32_t>(end), value);
  } else {
    for (int64_t i = first; i < end; ++i) *vector.row<int32_t>(i) = value;
  }
}

class Planner {
 public:
  explicit Planner(const moer_plan_args& args)
      : batch_(kit::batch_of(args)),
        layout_(batch_.slots, batch_.num_experts, args.pool),
        part_size_(kit::divide_up<int64_t>(batch_.slots, layout_.parts)),
        workspace_(static_cast<std::byte*>(args.workspace)),
        runs_(reinterpret_cast<Run*>(workspace_ + layout_.runs_at)),
        rows_(batch_.slot_rows && is_flat(batch_.slot_rows)
                  ? batch_.slot_rows.row<int32_t>(0)
                  : reinterpret_cast<int32_t*>(workspace_ + layout_.rows_at)) {}

  void run(const moer_thread_pool* pool) const {
    if (layout_.parts == 1) {
      count<1>(0);
      scan();
      return scatter<1>(0);
    }
    simd::parallel_for(pool, layout_.tasks, [&](int64_t task, int32_t /*worker*/) {
      count<kPartsPerTask>(task * kPartsPerTask);
    });
    scan();
    simd::parallel_for(pool, layout_.tasks, [&](int64_t task, int32_t /*worker*/) {
      scatter<kPartsPerTask>(task * kPartsPerTask);
    });
  }

 private:
  [[nodiscard]] bool is_flat(const kit::View& matrix) const {
    return batch_.tokens == 1 || matrix.stride == batch_.width;
  }
  [[nodiscard]] int32_t* counters(int64_t part) const {
    return reinterpret_cast<int32_t*>(workspace_) + part * layout_.counter_stride;
  }
  [[nodiscard]] int64_t first_slot(int64_t part) const {
    return std::min<int64_t>(part * part_size_, batch_.slots);
  }

  // Calls visit(elements, first slot, count) on each stretch of a [T, W] matrix that is contiguous.
  template <class Element, class Visit>
  void for_stretches(const kit::View& matrix, int64_t first, int64_t end, const Visit& visit) const {
    if (first == end) return;
    if (is_flat(matrix)) return visit(matrix.row<Element>(0) + first, first, end - first);
    for (int64_t token = first / batch_.width, column = first % batch_.width; first < end; column = 0) {
      const int64_t length = std::min(batch_.width - column, end - first);
      visit(matrix.row<Element>(token++) + column, first, length);
      first += length;
    }
  }

  template <class Id>
  void find_runs(int64_t first, int64_t end) const {
    for_stretches<Id>(batch_.ids, first, end, [&](const Id* ids, int64_t slot, int64_t length) {
      Run* runs = runs_ + slot;
      if (batch_.map_size >= 0) {
        for (int64_t i = 0; i < length; ++i) runs[i] = batch_.expert_for(ids[i]) + 1;
        return;
      }
      // The same without a map, in a form that the compiler vectorizes.
      const std::make_unsigned_t<Id> experts = batch_.num_experts;
      for (int64_t i = 0; i < length; ++i) {
        const std::make_unsigned_t<Id> id = ids[i];
        runs[i] = id < experts ? id + 1 : 0;
      }
    });
  }

  // Calls visit(the slot's counter, slot) on kParts parts in turns, each in rising order.
  template <int kParts, class Visit>
  void in_turns(int64_t first_part, const Visit& visit) const {
    const Run* runs = runs_;
    int32_t* counter[kParts];
    int64_t first[kParts];
    for (int part = 0; part < kParts; ++part) {
      counter[part] = counters(first_part + part);
      first[part] = first_slot(first_part + part);
    }
    const int64_t shortest = first_slot(first_part + kParts) - first[kParts - 1];
    for (int64_t i = 0; i < shortest; ++i) {
      for (int part = 0; part < kParts; ++part) {
        visit(counter[part][runs[first[part] + i]], first[part] + i);
      }
    }
    for (int part = 0; part < kParts; ++part) {
      const int64_t end = first_slot(first_part + part + 1);
      for (int64_t slot = first[part] + shortest; slot < end; ++slot) {
        visit(counter[part][runs[slot]], slot);
      }
    }
  }

  template <int kParts>
  void count(int64_t first_part) const {
    const int64_t first = first_slot(first_part);
    const int64_t end = first_slot(first_part + kParts);
    batch_.ids.dtype == MOER_I32 ? find_runs<int32_t>(first, end) : find_runs<int64_t>(first, end);
    std::fill(counters(first_part), counters(first_part + kParts), 0);
    in_turns<kParts>(first_part, [](int32_t& counter, int64_t /*slot*/) { ++counter; });
  }

  // Points each part's counter of `run` at its first row. Returns the row after the run's last slot.
  [[nodiscard]] int32_t place_parts(int run, int32_t row) const {
    for (int64_t part = 0; part < layout_.parts; ++part) {
      row += std::exchange(counters(part)[run], row);
    }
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

  // Writes every output but the rows that hold slots.
  void scan() const {
    // Slots that are left out get rows below 0.
    int32_t row = place_parts(0, batch_.empty_first ? 0 : INT32_MIN);
    row = row > 0 ? close_run(kit::kNoExpert, 0, row) : 0;
    const kit::View counts = batch_.counts;
    const kit::View offsets = batch_.offsets;
    const int experts = batch_.num_experts;
    for (int expert = 0; expert < experts; ++expert) {
      const int32_t end = place_parts(expert + 1, row);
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
  }

  template <int kParts>
  void scatter(int64_t first_part) const {
    if (!batch_.sorted_slots && !batch_.slot_rows) return;
    // Which slots are empty is unpredictable, so their stores go to `unused` without a branch.
    int32_t unused = 0;
    int32_t* sorted = batch_.sorted_slots ? batch_.sorted_slots.row<int32_t>(0) : &unused;
    const int64_t stride = batch_.sorted_slots ? batch_.sorted_slots.stride : 0;
    int32_t* rows = rows_;
    in_turns<kParts>(first_part, [&](int32_t& counter, int64_t slot) {
      const int32_t row = std::max(counter++, -1);
      rows[slot] = row;
      int32_t* const places[] = {sorted + std::max(row, 0) * stride, &unused};
      *places[row < 0] = static_cast<int32_t>(slot);
    });
    if (!batch_.slot_rows || is_flat(batch_.slot_rows)) return;
    for_stretches<int32_t>(batch_.slot_rows, first_slot(first_part), first_slot(first_part + kParts),
                           [&](int32_t* to, int64_t slot, int64_t length) { std::copy_n(rows + slot, length, to); });
  }

  kit::PlanBatch batch_;
  Layout layout_;
  int64_t part_size_;
  std::byte* workspace_;
  Run* runs_;      // each slot's run
  int32_t* rows_;  // each slot's row: slot_rows itself where that is contiguous
};

}  // namespace

kit::WorkspaceNeed Dispatcher::plan_workspace(const moer_plan_size_args& args) {
  return {static_cast<uint64_t>(Layout(args.num_slots, args.num_experts, args.pool).size), kCacheLine};
}

void Dispatcher::plan(const moer_plan_args& args) { Planner(args).run(args.pool); }

}  // namespace moe_router::cpu_dispatch
