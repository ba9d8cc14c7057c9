// The comparison must notice each way in which outputs can be wrong.
#include <doctest/doctest.h>

#include <cmath>
#include <cstring>

#include "cases/generate.hpp"
#include "conformance/small_case.hpp"
#include "driver/call.hpp"
#include "moe_router/kit/backend.hpp"
#include "reference/route.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

// The outputs of a backend that picked `ids`, and did the rest rightly.
Outputs picking(Case test, const Rows& ids) {
  test.in["forced_ids"] = matrix_of(MOER_I32, ids);
  return reference(test);
}

bool is_wrong(const Verdict& verdict, const std::string& words) {
  INFO(verdict.difference);
  CHECK(verdict.difference.find(words) != std::string::npos);
  return verdict.level == Level::kWrong;
}

char* bytes_of(const moer_tensor* tensor) { return static_cast<char*>(tensor->data); }

// A backend that writes the reference's outputs, and then does `mischief`.
Target copying(const Case& test, const std::function<void(const moer_route_args&)>& mischief) {
  return {.route =
              [=, right = reference(test)](const moer_route_args& args) {
                std::memcpy(args.ids->data, right["ids"].bytes.data(), right["ids"].bytes.size());
                std::memcpy(args.weights->data, right["weights"].bytes.data(),
                            right["weights"].bytes.size());
                mischief(args);
              },
          .workspace = [](moer_workspace_args& args) { args.size = 100, args.alignment = 16; }};
}

}  // namespace

TEST_CASE("a weight one ulp off is right but not identical, and one further off is wrong") {
  const Case test = small_case({{1, 2, 3}}, 2);
  Outputs got = reference(test);
  CHECK(compare(test, got).level == Level::kIdentical);
  got["weights"].set_number(0, 1, std::nextafter(2.0F, 3.0F));
  CHECK(compare(test, got).level == Level::kRight);
  CHECK(compare(test, got).difference == "weights[0, 1] is 2.00000024, wanted 2");
  for (const float weight : {2.0001F, NAN}) {
    got["weights"].set_number(0, 1, weight);
    CHECK(is_wrong(compare(test, got), "weights[0, 1]"));
  }
  CHECK(is_wrong(compare(test, test.out), "ids[0, 0] was not written, wanted 2"));
}

TEST_CASE("under every rule, computed weights one ulp off are right") {
  constexpr moer_uses kUses = kit::kKnown.uses & ~(MOER_USE_HIDDEN_STATES | MOER_USE_PACKED);
  int inexact = 0;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    const Case test =
        make_case(seed, {.uses = kUses, .max_logits = 3000, .settings = kit::kKnown.settings});
    const bool shared_are_copied = test.routing.shared_weight_func == MOER_SHARED_WEIGHT_CONSTANT;
    Outputs got = reference(test);
    for (Tensor* tensor : {&got["weights"], &got["dropped_weight"]}) {
      tensor->for_each([&](int64_t row, int64_t slot) {
        const float weight = tensor->number(row, slot);
        if (std::isinf(weight) || (slot >= test.routing.top_k && shared_are_copied)) return;
        tensor->set_number(row, slot, std::nextafter(weight, 0.0F));
      });
    }
    const Verdict verdict = compare(test, got);
    CHECK_MESSAGE(verdict.level != Level::kWrong, verdict.difference << "\n" << test.describe());
    inexact += verdict.level == Level::kRight ? 1 : 0;
  }
  CHECK(inexact > 200);
}

TEST_CASE("other picks are right only where rounding decides") {
  Case test = small_case({{0.5, 0.25, 0.25, 0.125}}, 2);
  add_bias(test, {0, 0.25, 0.25, 0});
  CHECK(compare(test, picking(test, {{0, 1}})).level == Level::kIdentical);
  CHECK(compare(test, picking(test, {{1, 2}})).level == Level::kRight);
  CHECK(is_wrong(compare(test, picking(test, {{0, 2}})), "ids[0, 1] is 2"));  // 1 has 2's inputs
  CHECK(is_wrong(compare(test, picking(test, {{0, 3}})), "ids[0, 1] is 3"));
  CHECK(is_wrong(compare(test, picking(test, {{0, 0}})), "ids[0, 1] is 0"));

  test.routing.num_expert_group = 2;
  test.routing.group_score = MOER_GROUP_SCORE_MAX;
  CHECK(compare(test, picking(test, {{2, 3}})).level == Level::kRight);
  CHECK(is_wrong(compare(test, picking(test, {{1, 2}})), "ids"));  // two groups, of one kept
}

TEST_CASE("groups with equal inputs tie by id under every rounding") {
  Case test = small_case({{0.5, 0.25, 0.25, 0.5}}, 1);
  test.routing.num_expert_group = 2;
  test.routing.group_score = MOER_GROUP_SCORE_TOP2_SUM;
  CHECK(is_wrong(compare(test, picking(test, {{3}})), "ids[0, 0] is 3, wanted 0"));
}

TEST_CASE("a change to any output of a serving case is wrong") {
  constexpr moer_uses kOutputUses =
      MOER_USE_LOGICAL_IDS | MOER_USE_PACKED | MOER_USE_EXPERT_LOAD | MOER_USE_DROPPED_WEIGHT;
  for (uint64_t seed = 1; seed <= 60; ++seed) {
    const Case test = make_case(seed, {.uses = kit::kKnown.uses & ~MOER_USE_HIDDEN_STATES,
                                       .always = kOutputUses,
                                       .tokens = 3,
                                       .settings = kit::kKnown.settings});
    const Outputs right = reference(test);
    for (const auto& row : kRows<moer_route_args>) {
      Outputs got = right;
      Tensor& tensor = got[row];
      if (!tensor) continue;
      tensor.set_bits(tensor.rows - 1, tensor.columns - 1, 0x7F000000);
      CHECK_MESSAGE(is_wrong(compare(test, got), row.name), test.describe());
    }
  }
}

TEST_CASE("gate logits must lie within the bound, and the routes must follow from them") {
  Case test = small_case({{0, 0}}, 1);
  test.in["logits"] = {};
  test.in["hidden_states"] = matrix_of(MOER_F32, {{1, 2}});
  test.in["gate_weight"] = matrix_of(MOER_F32, {{3, 0}, {2, 0.25}});
  test.in["gate_bias"] = vector_of(MOER_F32, {0, 0.5});
  test.out["logits_out"] = Tensor::matrix(MOER_F32, 1, 2);
  const Tensor rounded = matrix_of(MOER_F32, {{3, 3.0000005}});
  CHECK(compare(test, reference(test, rounded)).level == Level::kIdentical);
  CHECK(is_wrong(compare(test, reference(test, matrix_of(MOER_F32, {{3, 3.001}}))),
                 "logits_out[0, 1]"));
  Outputs stale = reference(test);
  stale["logits_out"] = rounded;
  CHECK(is_wrong(compare(test, stale), "ids[0, 0] is 0, wanted 1"));
}

TEST_CASE("with exact_gate, a logit one ulp off is wrong, and any NaN stands for any other") {
  LogitsCase test;
  test.in["hidden_states"] = matrix_of(MOER_F32, {{1, 2}, {NAN, 0}});
  test.in["gate_weight"] = matrix_of(MOER_F32, {{3, 0}});
  test.out["logits_out"] = Tensor::matrix(MOER_F32, 2, 1);
  test.exact_gate = true;
  Tensors<moer_logits_args> got = reference(test);
  got["logits_out"].set_bits(1, 0, 0xFFC00001);
  CHECK(compare(test, got).level == Level::kIdentical);
  got["logits_out"].set_number(0, 0, std::nextafter(3.0F, 4.0F));
  CHECK(is_wrong(compare(test, got), "logits_out[0, 0] is 3.00000024, wanted 3 by exact_gate"));
}

TEST_CASE("a write outside the outputs is wrong, in ordinary and in device memory") {
  Case test = small_case({{1, 2}, {2, 1}}, 1);
  test.out["ids"] = Tensor::matrix(MOER_I32, 2, 1, 1);
  test.out["weights"].edge = Edge::kElementAligned;
  DeviceMemory memory;
  SUBCASE("ordinary") {}
  SUBCASE("device") {
    memory.allocate = [](uint64_t size) {
      return std::shared_ptr<void>(std::aligned_alloc(256, size), std::free);
    };
    memory.copy = [](void* to, const void* from, uint64_t size, moer_copy_direction) {
      std::memcpy(to, from, size);
    };
  }
  const auto after = [&](const std::function<void(const moer_route_args&)>& mischief) {
    Target target = copying(test, mischief);
    target.memory = memory;
    return check(test, target);
  };
  using Args = const moer_route_args&;
  CHECK(after([](Args args) { std::memset(args.workspace, 0, 100); }).level == Level::kIdentical);
  CHECK(is_wrong(after([](Args args) { std::memset(args.workspace, 0, 101); }),
                 "past the end of the workspace"));
  CHECK(
      is_wrong(after([](Args args) { bytes_of(args.weights)[8] = 0; }), "past the end of weights"));
  CHECK(is_wrong(after([](Args args) { bytes_of(args.weights)[-1] = 0; }),
                 "before the start of weights"));
  CHECK(is_wrong(after([](Args args) { bytes_of(args.ids)[4] = 0; }), "between the rows of ids"));
  CHECK(
      is_wrong(after([](Args args) { bytes_of(args.logits)[0] = 1; }), "changed the input logits"));
}

TEST_CASE("a reloaded call has new contents at the same addresses") {
  const Case first = small_case({{1, 2}}, 1);
  const Case second = small_case({{4, 3}}, 1);
  const Target target = copying(second, [](const moer_route_args&) {});
  Call call(first, target);
  const auto* logits = static_cast<const float*>(call.args().logits->data);
  call.reload(second);
  CHECK(logits[0] == 4);
  target.route(call.args());
  CHECK(call.judge().level == Level::kIdentical);
  CHECK_THROWS_AS(call.reload(small_case({{1, 2, 3}}, 1)), Error);
}
