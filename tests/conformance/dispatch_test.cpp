// The reference's plan, permute and combine against answers worked out from docs/dispatch.md.
#include "reference/dispatch.hpp"

#include <doctest/doctest.h>

#include <cmath>

#include "cases/dispatch.hpp"
#include "cases/generate.hpp"
#include "conformance/small_case.hpp"
#include "judge/compare.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

using Integers = std::vector<int64_t>;

moer_routing three_experts() { return plain_routing(3, 2, MOER_SCORING_SOFTMAX); }

Integers integers(const Tensor& tensor) {
  Integers all;
  tensor.for_each([&](int64_t row, int64_t column) { all.push_back(tensor.integer(row, column)); });
  return all;
}

// Expert 1 has no slot, and slot 3 is empty.
PlanCase small_plan(const PlanSettings& settings) {
  return plan_case(three_experts(), matrix_of(MOER_I32, {{2, 0}, {2, -1}, {2, 0}}), settings);
}

// The last element of each output, changed, must be named.
template <class Args>
void check_changes_are_wrong(const CaseOf<Args>& test, int64_t rows_that_count = INT64_MAX) {
  const Tensors<Args> right = reference(test);
  CHECK_MESSAGE(compare(test, right).level == Level::kIdentical, test.describe());
  for (const auto& row : kRows<Args>) {
    Tensors<Args> got = right;
    Tensor& tensor = got[row];
    const int64_t last = std::min(tensor.rows, rows_that_count) - 1;
    if (tensor.bytes.empty() || last < 0) continue;
    tensor.set_bits(last, tensor.columns - 1, tensor.bits(last, tensor.columns - 1) ^ 1);
    const Verdict verdict = compare(test, got);
    CHECK(verdict.level == Level::kWrong);
    CHECK_MESSAGE(verdict.difference.starts_with(row.name), test.describe());
  }
}

}  // namespace

TEST_CASE("a plan sorts slots by expert and then by slot, and pads each run to whole blocks") {
  const Plan plan = reference(small_plan({.block_size = 2}));
  CHECK(integers(plan["counts"]) == Integers{2, 0, 3});
  CHECK(integers(plan["offsets"]) == Integers{0, 2, 2, 6});
  CHECK(integers(plan["sorted_slots"]) == Integers{1, 5, 0, 2, 4, 6, 6, 6, 6, 6});
  CHECK(integers(plan["slot_rows"]) == Integers{2, 0, 3, -1, 4, 1});
  CHECK(integers(plan["block_experts"]) == Integers{0, 2, 2, -1, -1});
  CHECK(integers(plan["num_padded"]) == Integers{6});
}

TEST_CASE("empty slots can form the first run, which ends at the first offset") {
  PlanCase test = small_plan({.block_size = 2, .empty_slots = MOER_EMPTY_SLOTS_FIRST});
  test.out["num_empty_blocks"] = test.out["num_padded"];
  const Plan plan = reference(test);
  CHECK(integers(plan["num_empty_blocks"]) == Integers{1});
  CHECK(integers(plan["offsets"]) == Integers{2, 4, 4, 8});
  CHECK(integers(plan["sorted_slots"]) == Integers{3, 6, 1, 5, 0, 2, 4, 6, 6, 6});
  CHECK(integers(plan["slot_rows"]) == Integers{4, 2, 5, 0, 6, 3});
  CHECK(integers(plan["block_experts"]) == Integers{-1, 0, 2, 2, -1});
}

TEST_CASE("a slot is empty if its id is outside the map, or its expert outside the plan") {
  PlanCase test = plan_case(three_experts(), matrix_of(MOER_I64, {{0, 1, 2, 3, 4, 0x1p32}}),
                            {.num_experts = 2});
  test.in["expert_map"] = vector_of(MOER_I32, {1, 2, -1, 0});
  CHECK(integers(reference(test)["slot_rows"]) == Integers{1, -1, -1, 0, -1, -1});
}

TEST_CASE("a plan of no rows is zeros and tails") {
  PlanCase test = plan_case(three_experts(), Tensor::matrix(MOER_I32, 0, 2), {.block_size = 4});
  test.out["sorted_slots"] = test.out["block_experts"] = Tensor::vector(MOER_I32, 2);
  const Plan plan = reference(test);
  CHECK(integers(plan["offsets"]) == Integers{0, 0, 0, 0});
  CHECK(integers(plan["sorted_slots"]) == Integers{0, 0});
  CHECK(integers(plan["block_experts"]) == Integers{-1, -1});
}

TEST_CASE("permute copies each slot's token and zeroes the padding, up to num_padded") {
  const Plan plan = reference(small_plan({.block_size = 2}));
  const PermuteCase test =
      permute_case(three_experts(), matrix_of(MOER_F16, {{1}, {2}, {3}}), plan);
  Tensors<moer_permute_args> out = reference(test);
  std::vector<float> rows = out["rows"].numbers();
  rows.resize(specified_rows(test));
  CHECK(rows == std::vector<float>{1, 3, 1, 2, 3, 0});
  out["rows"].set_number(6, 0, 5);
  CHECK(compare(test, out).level == Level::kIdentical);
}

TEST_CASE("combine reads no empty slot in either mode") {
  const Tensor weights = matrix_of(MOER_F32, {{1, 10}, {1, NAN}, {1, 10}});
  const auto combined = [&](moer_empty_slots mode, const Rows& rows) {
    const Plan plan = reference(small_plan({.empty_slots = mode}));
    return reference(
               combine_case(three_experts(), matrix_of(MOER_F32, rows), weights, plan))["output"]
        .numbers();
  };
  const std::vector<float> wanted{13, 4, 25};
  CHECK(combined(MOER_EMPTY_SLOTS_DROP, {{1}, {2}, {3}, {4}, {5}, {NAN}}) == wanted);
  CHECK(combined(MOER_EMPTY_SLOTS_FIRST, {{NAN}, {1}, {2}, {3}, {4}, {5}}) == wanted);
}

TEST_CASE("combine fuses each product, goes in slot order and rounds once") {
  const Plan plan = reference(plan_case(three_experts(), matrix_of(MOER_I32, {{2, 1, 0}})));
  // The rows hold the slots in reverse.
  const auto combined = [&](moer_dtype dtype, const Rows& rows,
                            const std::vector<double>& weights) {
    return reference(combine_case(three_experts(), matrix_of(dtype, rows),
                                  matrix_of(MOER_F32, {weights}), plan))["output"];
  };
  CHECK(combined(MOER_F32, {{0}, {1 + 0x1p-23}, {-1}}, {1, 1 - 0x1p-23, 1}).number(0) == -0x1p-46F);
  CHECK(combined(MOER_F32, {{1}, {-0x1p30}, {0x1p30}}, {1, 1, 1}).number(0) == 1);
  CHECK(combined(MOER_BF16, {{0x1p-8}, {0x1p-8}, {1}}, {1, 1, 1}).number(0) == 1 + 0x1p-7F);
  CHECK(combined(MOER_F16, {{0}, {-INFINITY}, {INFINITY}}, {1, 1, 1}).bits(0) == 0x7E00);
  CHECK(combined(MOER_F32, {{0}, {0}, {0}}, {-1, -1, -1}).bits(0) == 0);
}

TEST_CASE("one changed bit in any output of dispatch is wrong") {
  for (uint64_t seed = 1; seed <= 40; ++seed) {
    check_changes_are_wrong(draw_case<moer_plan_args>(seed, {.max_logits = 5000}));
    const PermuteCase permute = draw_case<moer_permute_args>(seed, {.max_logits = 5000});
    check_changes_are_wrong(permute, specified_rows(permute));
    check_changes_are_wrong(draw_case<moer_combine_args>(seed, {.max_logits = 5000}));
  }
}
