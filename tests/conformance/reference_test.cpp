// The reference against answers worked out from docs/routing.md.
#include "reference/route.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <utility>

#include "cases/generate.hpp"
#include "conformance/small_case.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

bool routes(const Case& test, const Rows& ids, const Rows& weights) {
  const Outputs out = reference(test);
  return out["ids"] == matrix_of(MOER_I32, ids) && out["weights"] == matrix_of(MOER_F32, weights);
}

Case grouped(const Rows& logits, int top_k, int groups, moer_group_score score) {
  Case test = small_case(logits, top_k);
  test.routing.num_expert_group = groups;
  test.routing.group_score = score;
  return test;
}

}  // namespace

TEST_CASE("the best come first, the lower id wins a tie, and -0 equals +0") {
  CHECK(routes(small_case({{1, 3, 2, 3}, {-1, -0.0, 0, -0.0}}, 3), {{1, 3, 2}, {1, 2, 3}},
               {{3, 3, 2}, {0, 0, 0}}));
}

TEST_CASE("NaN counts as the lowest float and infinity as the highest") {
  CHECK(routes(small_case({{NAN, -INFINITY, -1e38, INFINITY}}, 4), {{3, 2, 0, 1}},
               {{1e30, 0, 0, 0}}));
}

TEST_CASE("the bias steers the choice and stays out of the weights") {
  Case test = small_case({{1, 3, 4, 2}}, 2);
  add_bias(test, {9, 2, 0, NAN});
  test.routing.renormalize = 1;
  test.routing.routed_scaling_factor = 2;
  CHECK(routes(test, {{0, 1}}, {{0.5, 1.5}}));
}

TEST_CASE("without a bias, saturated scores and the soft cap make no false ties") {
  Case test = small_case({{50, 70, 60}}, 2);
  test.routing.scoring_func = MOER_SCORING_SIGMOID;
  test.routing.logit_softcap = 30;
  CHECK(routes(test, {{1, 2}}, {{1, 1}}));
}

TEST_CASE("a group scores its best key or its best two, and dropped groups are out") {
  const Rows logits{{5, 0, 0, 3, 1, 3}};
  CHECK(routes(grouped(logits, 2, 2, MOER_GROUP_SCORE_MAX), {{0, 1}}, {{5, 0}}));
  CHECK(routes(grouped(logits, 2, 2, MOER_GROUP_SCORE_TOP2_SUM), {{3, 5}}, {{3, 3}}));
  CHECK(routes(grouped(logits, 1, 6, MOER_GROUP_SCORE_TOP2_SUM), {{0}}, {{5}}));
  CHECK(routes(grouped({{-9, -8, -1, -20}}, 2, 2, MOER_GROUP_SCORE_MAX), {{2, 3}}, {{0, 0}}));
}

TEST_CASE("given ids keep their order and repeats, and those out of range leave the sum") {
  Case test = small_case({{1, 2, 9}, {1, 2, 9}}, 4);
  test.routing.renormalize = 1;
  const Rows ids{{0, -1, 1, 0}, {-1, -1, -1, -1}};
  const Rows weights{{0.25, 0, 0.5, 0.25}, {0, 0, 0, 0}};
  test.in["forced_ids"] = matrix_of(MOER_I64, {{0, 0x1p32, 1, 0}, {3, -1, -2, 3}});
  CHECK(routes(test, ids, weights));
  test.in["token_to_experts"] = std::exchange(test.in["forced_ids"], {});
  test.in["token_ids"] = vector_of(MOER_I32, {0, 2});
  CHECK(routes(test, ids, weights));
}

TEST_CASE("placement, shared experts, padding and the extra outputs work together") {
  Case test = small_case({{4, 2, 1}, {4, 1, 2}, {4, 2, 1}}, 2, 1);
  test.routing.num_physical_experts = 5;
  test.routing.shared_expert_weight = 0.5F;
  test.routing.padding_id = 0;
  test.in["logical_to_physical"] = matrix_of(MOER_I32, {{3, 4}, {1, 1}, {2, 2}});
  test.in["replica_count"] = vector_of(MOER_I32, {2, 1, 3});
  test.in["expert_scale"] = vector_of(MOER_F32, {-1, NAN, 1});
  test.in["num_valid_tokens"] = vector_of(MOER_I64, {2});
  test.out["logical_ids"] = Tensor::matrix(MOER_I32, 3, 2);
  test.out["packed"] = Tensor::matrix(MOER_I32, 3, 3);
  test.out["expert_load"] = vector_of(MOER_I32, {10, 10, 10, 10, 10});
  CHECK(routes(test, {{3, 1, 5}, {4, 0, 5}, {0, 0, 0}}, {{-4, 0, 0.5}, {-4, 0, 0.5}, {0, 0, 0}}));
  const Outputs out = reference(test);
  CHECK(out["logical_ids"] == matrix_of(MOER_I32, {{0, 1}, {0, 2}, {-1, -1}}));
  CHECK(out["packed"] ==
        matrix_of(MOER_I32, {{0x3C080, 0x10000, 0x53F00}, {0x4C080, 0, 0x53F00}, {0, 0, 0}}));
  CHECK(out["expert_load"] == vector_of(MOER_I32, {10, 11, 10, 11, 11}));
}

TEST_CASE("row_hash takes the low 32 bits of the row times 2654435769") {
  Case test = small_case({{1}, {1}, {1}}, 1);
  test.routing.num_physical_experts = 5;
  test.routing.replica_choice = MOER_REPLICA_ROW_HASH;
  test.in["logical_to_physical"] = matrix_of(MOER_I32, {{0, 1, 2, 3, 4}});
  test.in["replica_count"] = vector_of(MOER_I32, {5});
  CHECK(routes(test, {{0}, {2654435769 % 5}, {1013904242 % 5}}, {{1}, {1}, {1}}));
}

TEST_CASE("replica_offset is added to the row's index, modulo 2^32") {
  Case test = small_case({{1}, {1}}, 1);
  test.routing.num_physical_experts = 7;
  test.in["logical_to_physical"] = matrix_of(MOER_I32, {{0, 1, 2, 3, 4, 5, 6}});
  test.in["replica_count"] = vector_of(MOER_I32, {7});
  test.in["replica_offset"] = vector_of(MOER_I64, {0x1p32 + 2});
  CHECK(routes(test, {{2}, {3}}, {{1}, {1}}));
  test.in["replica_offset"] = vector_of(MOER_I32, {-1});
  CHECK(routes(test, {{4294967295 % 7}, {0}}, {{1}, {1}}));
}

TEST_CASE("a bias on the logits is added to the uncapped logit, and stays out of the weights") {
  Case test = small_case({{-1, -5, 2, 3e38}}, 3);
  add_bias(test, {1, 4.5, -3, INFINITY});
  test.routing.bias_target = MOER_BIAS_ON_LOGITS;
  CHECK(routes(test, {{3, 0, 1}}, {{1e30, 0, 0}}));
  test.routing.bias_target = MOER_BIAS_ON_SCORES;
  CHECK(routes(test, {{3, 1, 0}}, {{1e30, 0, 0}}));
}

TEST_CASE("bias_index chooses a row of the bias, and the first if it is out of range") {
  Case test = small_case({{1, 2}, {1, 2}, {1, 2}, {1, 2}}, 1);
  test.routing.use_correction_bias = 1;
  test.in["correction_bias"] = matrix_of(MOER_F32, {{5, 0}, {0, 5}});
  test.in["bias_index"] = vector_of(MOER_I64, {1, 0, 2, -1});
  CHECK(routes(test, {{1}, {0}, {0}, {0}}, {{2}, {1}, {1}, {1}}));
}

TEST_CASE("a token in image_range takes image_bias, and picks by score where others are forced") {
  Case test = small_case({{1, 2, 3}, {1, 2, 3}, {1, 2, 3}, {1, 2, 3}}, 1);
  test.routing.use_correction_bias = 1;
  test.in["correction_bias"] = matrix_of(MOER_F32, {{5, 0, 0}});
  test.in["bias_index"] = vector_of(MOER_I64, {99, 100, 104, 105});
  test.in["image_bias"] = vector_of(MOER_BF16, {0, 5, 0});
  test.in["image_range"] = vector_of(MOER_I32, {100, 105});
  CHECK(routes(test, {{0}, {1}, {1}, {0}}, {{1}, {2}, {2}, {1}}));
  test.in["forced_ids"] = matrix_of(MOER_I32, {{2}, {2}, {2}, {2}});
  CHECK(routes(test, {{2}, {1}, {1}, {2}}, {{3}, {2}, {2}, {3}}));
}

TEST_CASE("rows that forced_mask leaves out pick by score") {
  Case test = small_case({{1, 2}, {1, 2}}, 1);
  test.in["forced_ids"] = matrix_of(MOER_I32, {{0}, {0}});
  test.in["forced_mask"] = vector_of(MOER_BOOL, {0, 2});
  CHECK(routes(test, {{1}, {0}}, {{2}, {1}}));
}

TEST_CASE("a shared expert's column gives its weight, and is never picked") {
  Case test = small_case({{0, 0, 99, 0}}, 1, 2);
  test.routing.num_experts = test.routing.num_physical_experts = 2;
  test.routing.scoring_func = MOER_SCORING_SOFTMAX;
  test.routing.shared_weight_func = MOER_SHARED_WEIGHT_SIGMOID;
  test.routing.shared_expert_weight = 3;
  test.routing.routed_scaling_factor = 8;
  CHECK(routes(test, {{0, 2, 3}}, {{4, 3, 1.5}}));

  test.routing.scoring_func = MOER_SCORING_SIGMOID;
  test.routing.shared_weight_func = MOER_SHARED_WEIGHT_JOINT;
  test.routing.shared_expert_weight = 1;
  test.routing.renormalize = 1;
  test.in["expert_scale"] = vector_of(MOER_F32, {10, 10});
  CHECK(routes(test, {{0, 2, 3}}, {{20, 4, 2}}));
}

TEST_CASE("with an epsilon of 0 the weights are true ratios, and a sum of 0 gives zeros") {
  Case test = small_case({{-100, -100, -100, -100}}, 4);
  test.routing.renormalize = 1;
  test.routing.renormalize_epsilon = 0;
  CHECK(routes(test, {{0, 1, 2, 3}}, {{0, 0, 0, 0}}));
  for (const moer_scoring_func scoring : {MOER_SCORING_SIGMOID, MOER_SCORING_SQRTSOFTPLUS}) {
    test.routing.scoring_func = scoring;
    CHECK(routes(test, {{0, 1, 2, 3}}, {{0.25, 0.25, 0.25, 0.25}}));
  }
}

TEST_CASE("sparsemixer weighs each pick among the experts near it that are left") {
  Case test = small_case({{5, 1, 5, 5, 5}, {0, 9, 3, 2, 3}, {0, 0, -1, -1, -1}}, 2);
  test.routing.scoring_func = MOER_SCORING_SPARSEMIXER;
  test.routing.jitter_epsilon = 0.01F;
  CHECK(routes(test, {{0, 2}, {1, 2}, {0, 1}}, {{0.25, 1.0F / 3}, {1, 0.5}, {0.5, 1}}));
  test.in["forced_ids"] = matrix_of(MOER_I32, {{3, 3}, {-1, 1}, {1, 0}});
  CHECK(routes(test, {{3, 3}, {-1, 1}, {1, 0}}, {{0.25, 0}, {0, 1}, {0.5, 1}}));
}

TEST_CASE("expert_map comes after the load and before packed, and what it drops is summed") {
  Case test = small_case({{4, 2, 1}, {4, 2, 1}}, 3, 1);
  test.routing.shared_expert_weight = 0.5F;
  test.in["expert_map"] = vector_of(MOER_I64, {32768, 7, -1, 0x1p31});
  test.in["num_valid_tokens"] = vector_of(MOER_I32, {1});
  add_output(test, "dropped_weight");
  add_output(test, "expert_load");
  const Rows padded_ids{{32768, 7, -1, -1}, {-1, -1, -1, -1}};
  CHECK(routes(test, padded_ids, {{4, 2, 0, 0}, {0, 0, 0, 0}}));
  CHECK(reference(test)["dropped_weight"].numbers() == std::vector<float>{1.5F, 0});
  CHECK(reference(test)["expert_load"].bytes == vector_of(MOER_I32, {1, 1, 1}).bytes);

  add_output(test, "packed");
  CHECK(routes(test, {{-1, 7, -1, -1}, {-1, -1, -1, -1}}, {{0, 2, 0, 0}, {0, 0, 0, 0}}));
  CHECK(reference(test)["packed"].integer(0, 1) == 0x74000);
  CHECK(reference(test)["dropped_weight"].numbers() == std::vector<float>{5.5F, 0});
}

TEST_CASE("the exact gate sums chains of 256 fused products, and then the bias") {
  Inputs in;
  in["hidden_states"] = matrix_of(MOER_F32, {std::vector<double>(258, 1)});
  in["gate_weight"] = matrix_of(MOER_F32, {std::vector<double>(258, 0x1p-24)});
  in["gate_weight"].set_number(0, 0, 1);
  in["gate_bias"] = vector_of(MOER_F32, {-1});
  // The first chain loses each small term, and the second holds two.
  CHECK(exact_logits(in).number(0) == 0x1p-23F);

  in["hidden_states"] = matrix_of(MOER_F32, {{-1, 1 + 0x1p-23}});
  in["gate_weight"] = matrix_of(MOER_F32, {{1, 1 - 0x1p-23}});
  in["gate_bias"] = {};
  CHECK(exact_logits(in).number(0) == -0x1p-46F);
}

TEST_CASE("replaying a row's ids gives the same weight bits") {
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    Case test = make_case(
        seed,
        {.always = MOER_USE_LOGICAL_IDS, .max_logits = 5000, .settings = kit::kKnown.settings});
    const Outputs picked = reference(test);
    test.in["forced_ids"] = picked["logical_ids"];
    test.in["correction_bias"] = {};
    CHECK_MESSAGE(reference(test) == picked, test.describe());
  }
}
