// The reference against answers worked out from docs/routing.md, and the cases that it is given.
#include "reference/route.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "cases/generate.hpp"
#include "conformance/small_case.hpp"
#include "moe_router/kit/backend.hpp"
#include "moe_router/kit/floats.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

bool routes(const Case& test, const Rows& ids, const Rows& weights) {
  const Outputs out = reference(test);
  return out.ids == matrix_of(MOER_I32, ids) && out.weights == matrix_of(MOER_F32, weights);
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
  test.in.forced_ids = matrix_of(MOER_I64, {{0, 0x1p32, 1, 0}, {3, -1, -2, 3}});
  CHECK(routes(test, ids, weights));
  test.in.token_to_experts = std::exchange(test.in.forced_ids, {});
  test.in.token_ids = vector_of(MOER_I32, {0, 2});
  CHECK(routes(test, ids, weights));
}

TEST_CASE("placement, shared experts, padding and the extra outputs work together") {
  Case test = small_case({{4, 2, 1}, {4, 1, 2}, {4, 2, 1}}, 2, 1);
  test.routing.num_physical_experts = 5;
  test.routing.shared_expert_weight = 0.5F;
  test.routing.padding_id = 0;
  test.in.logical_to_physical = matrix_of(MOER_I32, {{3, 4}, {1, 1}, {2, 2}});
  test.in.replica_count = vector_of(MOER_I32, {2, 1, 3});
  test.in.expert_scale = vector_of(MOER_F32, {-1, NAN, 1});
  test.in.num_valid_tokens = vector_of(MOER_I64, {2});
  test.out.logical_ids = Tensor::matrix(MOER_I32, 3, 2);
  test.out.packed = Tensor::matrix(MOER_I32, 3, 3);
  test.out.expert_load = vector_of(MOER_I32, {10, 10, 10, 10, 10});
  CHECK(routes(test, {{3, 1, 5}, {4, 0, 5}, {0, 0, 0}}, {{-4, 0, 0.5}, {-4, 0, 0.5}, {0, 0, 0}}));
  const Outputs out = reference(test);
  CHECK(out.logical_ids == matrix_of(MOER_I32, {{0, 1}, {0, 2}, {-1, -1}}));
  CHECK(out.packed ==
        matrix_of(MOER_I32, {{0x3C080, 0x10000, 0x53F00}, {0x4C080, 0, 0x53F00}, {0, 0, 0}}));
  CHECK(out.expert_load == vector_of(MOER_I32, {10, 11, 10, 11, 11}));
}

TEST_CASE("row_hash takes the low 32 bits of the row times 2654435769") {
  Case test = small_case({{1}, {1}, {1}}, 1);
  test.routing.num_physical_experts = 5;
  test.routing.replica_choice = MOER_REPLICA_ROW_HASH;
  test.in.logical_to_physical = matrix_of(MOER_I32, {{0, 1, 2, 3, 4}});
  test.in.replica_count = vector_of(MOER_I32, {5});
  CHECK(routes(test, {{0}, {2654435769 % 5}, {1013904242 % 5}}, {{1}, {1}, {1}}));
}

TEST_CASE("replaying a row's ids gives the same weight bits") {
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    Case test = make_case(seed, {.always = MOER_USE_LOGICAL_IDS, .max_logits = 5000});
    const Outputs picked = reference(test);
    test.in.forced_ids = picked.logical_ids;
    test.in.correction_bias = {};
    CHECK_MESSAGE(reference(test) == picked, test.describe());
  }
}

TEST_CASE("cases pass only the tensors allowed, and every two that can go together") {
  constexpr moer_uses kSome = MOER_USE_PADDING_MASK | MOER_USE_PLACEMENT;
  std::set<moer_uses> pairs;
  for (uint64_t seed = 1; seed <= 600; ++seed) {
    if (seed <= 100)
      CHECK((make_case(seed, {.uses = kSome, .max_logits = 1}).uses() & ~kSome) == 0);
    const moer_uses uses = make_case(seed, {.uses = kit::kAllUses, .max_logits = 1}).uses();
    for (moer_uses a = 1; a <= uses; a <<= 1) {
      for (moer_uses b = 1; b < a; b <<= 1) {
        if ((uses & a) != 0 && (uses & b) != 0) pairs.insert(a | b);
      }
    }
  }
  CHECK_FALSE(pairs.contains(MOER_USE_FORCED_IDS | MOER_USE_TOKEN_TABLE));
  CHECK_FALSE(pairs.contains(MOER_USE_NUM_VALID_TOKENS | MOER_USE_PADDING_MASK));
  CHECK(pairs.size() == 12 * 11 / 2 - 2);
}

TEST_CASE("one lost bit of a score, or of a logit, changes the set of picks in several cases") {
  int by_score = 0;
  int by_logit = 0;
  for (uint64_t seed = 1; seed <= 600; ++seed) {
    const Case test = make_case(seed, {.max_logits = 10000});
    for (int64_t row = 0; row < test.tokens(); ++row) {
      ScoredRow scored = score_row(test, test.in.logits, row);
      const std::vector<int32_t> right = choose(test, row, scored);
      for (int e = 0; e < test.routing.num_experts; ++e) {
        const float value = scored.keys_are_logits ? scored.keys[e] : scored.scores[e];
        scored.keys[e] = kit::float_of(kit::bits_of(value) & ~1U) + scored.biases[e];
      }
      if (std::is_permutation(right.begin(), right.end(), choose(test, row, scored).begin()))
        continue;
      ++(scored.keys_are_logits ? by_logit : by_score);
      break;
    }
  }
  CHECK(by_score >= 5);
  CHECK(by_logit >= 5);
}

TEST_CASE("a seed gives the same case with every compiler") {
  uint64_t digest = 0;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    const Case test = make_case(seed, {.uses = kit::kAllUses, .max_logits = 3000});
    for (const char letter : test.describe())
      digest = digest * 31 + static_cast<unsigned char>(letter);
    for (const auto& field : kInputs) {
      for (const unsigned char byte : (test.in.*field.tensor).bytes) digest = digest * 31 + byte;
    }
  }
  // Renew this number when the generator or the exact arithmetic changes on purpose.
  CHECK(digest == 367308714496088731U);
}
