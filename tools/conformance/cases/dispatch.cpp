#include "cases/dispatch.hpp"

#include <algorithm>
#include <limits>

#include "cases/draw.hpp"
#include "cases/generate.hpp"
#include "cases/typical.hpp"
#include "cases/values.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "moe_router/kit/sizes.hpp"
#include "reference/dispatch.hpp"

namespace moe_router::conformance {
namespace {

// The most rows that a plan of these slots can fill, before any rounding to whole blocks.
int64_t row_bound(int64_t slots, const PlanSettings& settings) {
  const int64_t runs =
      settings.num_experts + (settings.empty_slots == MOER_EMPTY_SLOTS_FIRST ? 1 : 0);
  return slots + std::min(slots, runs) * (settings.block_size - 1);
}

Tensor i32_vector(int64_t size) { return aligned(Tensor::vector(MOER_I32, size)); }

// Dispatch reads none of a router's settings here, so any router can take these cases. Most of
// permute's and combine's come from a real plan, and some hold any numbers at all.
class Generator {
 public:
  Generator(uint64_t seed, const CaseOptions& options)
      : routing_(options.routing.value_or(plain_routing(8, 2, MOER_SCORING_SOFTMAX))),
        seed_(seed),
        uses_(options.uses),
        random_(seed),
        draw_(random_),
        is_large_(random_.percent(5)),
        budget_(std::max<int64_t>(4 * options.max_logits / (is_large_ ? 1 : 32), 1)) {}

  PlanCase plan() {
    PlanCase test = any_plan(std::max<int64_t>(budget_ / 4, 1), budget_);
    choose_outputs(test);
    return finished(std::move(test));
  }

  PermuteCase permute() {
    const int64_t columns = random_columns();
    const Plan plan = plan_for(columns);
    Tensor hidden = Tensor::matrix(draw_.float_type(), plan["slot_rows"].rows, columns);
    // A copy must keep every bit, those of a NaN too.
    hidden.for_each(
        [&](int64_t row, int64_t column) { hidden.set_bits(row, column, random_.bits()); });
    PermuteCase test = permute_case(routing_, std::move(hidden), plan);
    if (random_.percent(15)) {
      const int64_t slots = plan["slot_rows"].rows * plan["slot_rows"].columns;
      test.in["sorted_slots"] = draw_.with_indices(plan["sorted_slots"], 0, slots);
      test.in["num_padded"] = draw_.with_indices(plan["num_padded"], 0, plan["sorted_slots"].rows);
    }
    if (random_.percent(30)) test.in["num_padded"] = {};
    return finished(std::move(test));
  }

  CombineCase combine() {
    const int64_t columns = random_columns();
    Plan plan = plan_for(columns);
    const int64_t rows = plan["sorted_slots"].rows;
    if (random_.percent(15)) {
      plan["slot_rows"] = draw_.with_indices(plan["slot_rows"], 0, rows);
      plan["offsets"] = draw_.with_strays(plan["offsets"], 0, rows);
    }
    Tensor expert_outputs = Tensor::matrix(draw_.float_type(), rows, columns);
    Tensor weights = Tensor::matrix(random_.percent(60) ? MOER_F32 : draw_.float_type(),
                                    plan["slot_rows"].rows, plan["slot_rows"].columns);
    fill_factors(random_, expert_outputs, weights);
    CombineCase test = combine_case(routing_, std::move(expert_outputs), std::move(weights), plan);
    spoil_what_is_not_read(test);
    return finished(std::move(test));
  }

 private:
  template <class Args>
  CaseOf<Args> finished(CaseOf<Args> test) {
    test.seed = seed_;
    if (random_.percent(25)) test.spare_tokens = random_.up_to(2000);
    for (const auto& row : kRows<Args>) {
      Tensor& tensor = row.is_written() ? test.out[row] : test.in[row];
      tensor = draw_.laid_out(tensor);
    }
    return test;
  }

  // Often at or beside a power of two, where a kernel changes its method.
  int64_t random_count(int64_t most) {
    const int64_t power = int64_t{1} << random_.between(1, 12);
    const int64_t beside = power + random_.between(-1, 1);
    return std::min(most, random_.percent(50) ? beside : random_.up_to(most));
  }

  int64_t random_columns() {
    if (random_.percent(1)) return 0;
    const int64_t most = std::max<int64_t>(budget_ / 16, 1);
    return std::min(most, random_.one_of<int64_t>(
                              {random_count(8192), random_count(300), 64 * random_.up_to(112)}));
  }

  Plan plan_for(int64_t columns) {
    const int64_t rows = std::max<int64_t>(budget_ / (columns + 4), 1);
    return reference(any_plan(rows, 2 * rows));
  }

  PlanCase any_plan(int64_t max_slots, int64_t max_rows) {
    const int64_t width = random_.one_of<int64_t>({1, 2, 8, 8, 9, random_.up_to(128)});
    const int64_t most = std::max<int64_t>(max_slots / width, 1);
    int64_t tokens = random_.one_of<int64_t>(
        {1, random_count(most), std::max<int64_t>(random_count(max_slots) / width, 1),
         std::min(most, 1024 / width + random_.between(0, 1))});
    if (is_large_) tokens = random_.between(most / 4 + 1, most);
    if (random_.percent(3)) tokens = 0;
    const moer_dtype dtype = draw_.index_type();
    Tensor ids = Tensor::matrix(dtype, tokens, random_.percent(1) ? 0 : width);

    const PlanSettings settings = random_settings(ids.rows * ids.columns, max_rows);
    Tensor map;
    if (random_.percent(35)) map = random_map(settings.num_experts);
    fill_ids(ids, map ? map.rows : settings.num_experts, settings.block_size);
    PlanCase test = plan_case(routing_, std::move(ids), settings);
    test.in["expert_map"] = std::move(map);
    return test;
  }

  PlanSettings random_settings(int64_t slots, int64_t max_rows) {
    PlanSettings settings;
    settings.num_experts = random_.percent(3)
                               ? MOER_MAX_PLAN_EXPERTS
                               : random_.one_of<int64_t>({8, 128, 256, 257, random_count(64),
                                                          random_count(MOER_MAX_PLAN_EXPERTS)});
    settings.empty_slots = random_.one_of({MOER_EMPTY_SLOTS_DROP, MOER_EMPTY_SLOTS_FIRST});
    settings.block_size = random_.one_of<int64_t>(
        {1, 1, 1, 16, 48, 64, 128, random_.up_to(40), random_count(MOER_MAX_BLOCK_SIZE)});
    while (settings.block_size > 1 && row_bound(slots, settings) > max_rows)
      settings.block_size /= 2;
    return settings;
  }

  // A rank's share of the experts, or any numbers.
  Tensor random_map(int64_t experts) {
    const int64_t size = random_.percent(3) ? 0 : random_.up_to(4 * experts + 8);
    Tensor map = Tensor::vector(draw_.index_type(), size);
    if (random_.percent(50)) return draw_.with_indices(std::move(map), 0, experts - 1);
    const int64_t first = random_.between(0, size / 2);
    for (int64_t id = 0; id < size; ++id) {
      map.set_integer(id, 0, id >= first && id < first + experts ? id - first : -1);
    }
    return map;
  }

  void fill_ids(Tensor& ids, int64_t count, int64_t block_size) {
    const int64_t last = std::max<int64_t>(count, 1) - 1;
    const int64_t hot = random_.between(0, last);
    const int64_t kind = random_.between(0, 9);
    const auto id_of = [&](int64_t slot) -> int64_t {
      switch (kind) {
        case 0: return hot;
        case 1: return random_.percent(80) ? hot : random_.between(0, last);
        case 2: return last + 1 - random_.up_to(last + 1);
        case 3: return slot % (last + 1);                      // as many runs as can be
        case 4: return last - slot / block_size % (last + 1);  // runs that need no padding
        case 5: return random_.percent(95) ? -1 : hot;
        default: return random_.between(0, last);
      }
    };
    ids.for_each([&](int64_t row, int64_t column) {
      ids.set_integer(row, column, id_of(row * ids.columns + column));
    });
    ids = draw_.with_strays(std::move(ids), 0, last);
  }

  // Some are left out, and the two of free length are the usual, the shortest or a longer one.
  void choose_outputs(PlanCase& test) {
    const moer_plan_args& fields = test.fields;
    const int64_t block = fields.block_size;
    const int64_t slots = test.in["ids"].rows * test.in["ids"].columns;
    const int64_t fewest_blocks =
        row_bound(slots, {block, fields.num_experts, fields.empty_slots}) / block;
    const auto resize = [&](Tensor& tensor, int64_t shortest, int64_t most_added) {
      tensor = i32_vector(random_.one_of(
          {tensor.rows, tensor.rows, shortest, shortest + random_.up_to(most_added)}));
    };
    resize(test.out["sorted_slots"], fewest_blocks * block, 3 * block + 2000);
    resize(test.out["block_experts"], fewest_blocks, 2000);
    const int left_out = random_.one_of({0, 0, 30, 60});
    for (const auto& row : kRows<moer_plan_args>) {
      if (row.use == 0 && random_.percent(left_out)) test.out[row] = {};
    }
    if ((uses_ & MOER_USE_NUM_EMPTY_BLOCKS) != 0 && random_.percent(50)) {
      test.out["num_empty_blocks"] = i32_vector(1);
    }
  }

  // Nobody has written the rows that no slot takes, and an empty slot's weight may be anything.
  static void spoil_what_is_not_read(CombineCase& test) {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    Tensor& rows = test.in["expert_outputs"];
    std::vector<bool> is_read(rows.rows);
    test.in["weights"].for_each([&](int64_t token, int64_t slot) {
      if (const auto row = row_of_slot(test, token, slot)) {
        is_read[*row] = true;
      } else {
        test.in["weights"].set_number(token, slot, kNan);
      }
    });
    rows.for_each([&](int64_t row, int64_t column) {
      if (!is_read[row]) rows.set_number(row, column, kNan);
    });
  }

  moer_routing routing_;
  uint64_t seed_;
  moer_uses uses_;
  Random random_;
  Draw draw_;
  bool is_large_;   // enough to split among threads
  int64_t budget_;  // roughly bounds each tensor; few cases come near it
};

}  // namespace

PlanCase plan_case(const moer_routing& routing, Tensor ids, const PlanSettings& settings) {
  PlanSettings full = settings;
  if (full.num_experts == 0) {
    full.num_experts = routing.num_physical_experts + routing.num_fused_shared_experts;
  }
  const int64_t blocks = kit::divide_up(row_bound(ids.rows * ids.columns, full), full.block_size);
  PlanCase test{.routing = routing};
  test.fields.num_experts = full.num_experts;
  test.fields.block_size = full.block_size;
  test.fields.empty_slots = full.empty_slots;
  test.out["counts"] = i32_vector(full.num_experts);
  test.out["offsets"] = i32_vector(full.num_experts + 1);
  test.out["sorted_slots"] = i32_vector(blocks * full.block_size);
  test.out["slot_rows"] = aligned(Tensor::matrix(MOER_I32, ids.rows, ids.columns));
  test.out["block_experts"] = i32_vector(blocks);
  test.out["num_padded"] = i32_vector(1);
  test.in["ids"] = std::move(ids);
  return test;
}

PermuteCase permute_case(const moer_routing& routing, Tensor hidden_states, const Plan& plan) {
  PermuteCase test{.routing = routing};
  test.fields.slots_per_token = plan["slot_rows"].columns;
  test.out["rows"] = aligned(
      Tensor::matrix(hidden_states.dtype, plan["sorted_slots"].rows, hidden_states.columns));
  test.in["hidden_states"] = std::move(hidden_states);
  test.in["sorted_slots"] = plan["sorted_slots"];
  test.in["num_padded"] = plan["num_padded"];
  return test;
}

CombineCase combine_case(const moer_routing& routing, Tensor expert_outputs, Tensor weights,
                         const Plan& plan) {
  CombineCase test{.routing = routing};
  test.out["output"] =
      aligned(Tensor::matrix(expert_outputs.dtype, weights.rows, expert_outputs.columns));
  test.in["expert_outputs"] = std::move(expert_outputs);
  test.in["weights"] = std::move(weights);
  test.in["slot_rows"] = plan["slot_rows"];
  test.in["offsets"] = plan["offsets"];
  return test;
}

template <>
PlanCase draw_case(uint64_t seed, const CaseOptions& options) {
  return Generator(seed, options).plan();
}

template <>
PermuteCase draw_case(uint64_t seed, const CaseOptions& options) {
  return Generator(seed, options).permute();
}

template <>
CombineCase draw_case(uint64_t seed, const CaseOptions& options) {
  const kit::StandardFloatMode mode;
  return Generator(seed, options).combine();
}

}  // namespace moe_router::conformance
