// The cases that the reference and the backends are given.
#include "cases/generate.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <set>

#include "cases/dispatch.hpp"
#include "moe_router/kit/floats.hpp"
#include "reference/route.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

constexpr CaseOptions kTiny{
    .uses = kit::kKnown.uses, .max_logits = 1, .settings = kit::kKnown.settings};

template <class Args>
void check_that_each_row_is_drawn(const CaseOptions& options) {
  std::array<kit::Dtypes, kRows<Args>.size()> drawn{};
  for (uint64_t seed = 1; seed <= 1000; ++seed) {
    const CaseOf<Args> test = draw_case<Args>(seed, options);
    for (const RowOf<Args> row : kRows<Args>) {
      if (test.passes(row)) drawn[row.index()] |= kit::only(test.tensor(row).dtype);
    }
  }
  for (const RowOf<Args> row : kRows<Args>) {
    CHECK_MESSAGE(drawn[row.index()] == row->dtypes, std::string(row->name));
  }
}

template <class Args>
void add_to_digest(uint64_t& digest, const CaseOf<Args>& test) {
  for (const char letter : test.describe())
    digest = digest * 31 + static_cast<unsigned char>(letter);
  for (const auto& row : kRows<Args>) {
    for (const unsigned char byte : test.in[row].bytes) digest = digest * 31 + byte;
  }
}

}  // namespace

TEST_CASE("each of the contract's tensors is drawn, in each of its types") {
  check_that_each_row_is_drawn<moer_route_args>(kTiny);
  check_that_each_row_is_drawn<moer_logits_args>(kTiny);
  check_that_each_row_is_drawn<moer_plan_args>({.uses = kit::kKnown.uses, .max_logits = 25});
  check_that_each_row_is_drawn<moer_permute_args>({.max_logits = 25});
  check_that_each_row_is_drawn<moer_combine_args>({.max_logits = 25});
  check_that_each_row_is_drawn<moer_experts_args>({.max_logits = 1, .tokens = 1});
}

TEST_CASE("experts are drawn in each format with each type of hidden states, and in each layout") {
  std::set<std::pair<std::string, moer_dtype>> formats;
  std::set<std::pair<moer_activation, bool>> activations;
  std::set<std::string> layouts;
  for (uint64_t seed = 1; seed <= 1000; ++seed) {
    const auto test = draw_case<moer_experts_args>(seed, {.max_logits = 300, .tokens = 1});
    const Projection& up = test.projections[1];
    for (const kit::WeightFormat& format : kit::kWeightFormats) {
      if (up.weight().memory.dtype == format.dtype &&
          up.scales().memory.dtype == format.scale_dtype &&
          up.block == std::array{format.block_outputs, format.block_inputs}) {
        formats.emplace(format.name, test.in["hidden_states"].dtype);
      }
    }
    activations.emplace(test.fields.activation, static_cast<bool>(test.projections[0]));
    const auto [by_expert, by_output, by_input] = up.weight().strides;
    if (by_input > 2) layouts.insert(by_output == 2 ? "transposed and interleaved" : "transposed");
    if (by_input == 1 && by_output == 2 * up.weight().shape[2]) layouts.insert("interleaved");
    if (by_expert < 0 || by_output < 0) layouts.insert("backwards");
    if (by_expert == 0) layouts.insert("one matrix for all");
  }
  CHECK(formats.size() == 3 * kit::kWeightFormats.size());
  const auto may_lack_a_gate =
      std::ranges::count(kit::kActivations, false, &kit::ActivationRow::needs_gate);
  CHECK(activations.size() == kit::kActivations.size() + may_lack_a_gate);
  CHECK(layouts.size() == 5);
}

TEST_CASE("each of the contract's settings is drawn, with each of its choices") {
  for (const kit::Setting& setting : kit::kSettings) {
    INFO(std::string(setting.key));
    std::set<double> drawn;
    for (uint64_t seed = 1; seed <= 1000; ++seed) {
      drawn.insert(setting.get(routing_of(seed, kit::kKnown.settings)));
    }
    CHECK(drawn.size() > 1);
    for (size_t i = 0; i < setting.choices.size(); ++i) CHECK(drawn.contains(setting.least + i));
    for (const auto& [value, bit] : setting.additions) CHECK((bit == 0 || drawn.contains(value)));
  }
}

TEST_CASE("cases need no more than is allowed") {
  constexpr kit::Served kSome{MOER_USE_PADDING_MASK | MOER_USE_PLACEMENT | MOER_USE_HIDDEN_STATES,
                              MOER_SETTINGS_1_0 | MOER_SETTING_SHARED_SIGMOID};
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    const Case test =
        make_case(seed, {.uses = kSome.uses, .max_logits = 1, .settings = kSome.settings});
    CHECK((test.uses() & ~kSome.uses) == 0);
    CHECK((kit::settings_of(test.routing) & ~kSome.settings) == 0);
    CHECK_FALSE(test.exact_gate);
  }
}

TEST_CASE("every two of route's tensors and settings that can go together are drawn together") {
  std::set<std::string> names;
  std::set<std::pair<std::string, std::string>> pairs;
  for (uint64_t seed = 1; seed <= 12000; ++seed) {
    const Case test = make_case(seed, kTiny);
    std::vector<std::string> drawn = kit::names_of_settings(
        kit::settings_of(test.routing) | (test.exact_gate ? MOER_SETTING_EXACT_GATE : 0));
    for (std::string& name : kit::names_of_uses(test.uses())) drawn.push_back(std::move(name));
    for (const std::string& one : drawn) {
      names.insert(one);
      for (const std::string& other : drawn) pairs.emplace(one, other);
    }
  }
  std::set<std::string> apart;
  for (const std::string& one : names) {
    for (const std::string& other : names) {
      if (one < other && !pairs.contains({one, other}))
        apart.insert(std::string(one).append(" / ").append(other));
    }
  }
  const std::set<std::string> excluded{"bias_index / scoring_func: sparsemixer",
                                       "bias_target: logits / scoring_func: sparsemixer",
                                       "forced_ids / token_ids",
                                       "image_bias / scoring_func: sparsemixer",
                                       "image_range / scoring_func: sparsemixer",
                                       "forced_ids / token_to_experts",
                                       "num_valid_tokens / padding_mask",
                                       "scoring_func: sparsemixer / shared_weight_func: joint",
                                       "shared_weight_func: joint / shared_weight_func: sigmoid"};
  for (const std::string& pair : apart) CHECK_MESSAGE(excluded.contains(pair), pair);
  CHECK(apart.size() == excluded.size());
}

TEST_CASE("plans are drawn with no rows, odd blocks, many slots and buffers of every length") {
  std::set<std::string> seen;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    const PlanCase test = draw_case<moer_plan_args>(seed, {});
    const moer_plan_args& fields = test.fields;
    const int64_t slots = test.tokens() * test.in["ids"].columns;
    const auto rows =
        kit::plan_rows(slots, fields.num_experts, fields.block_size, fields.empty_slots);
    const Tensor& sorted = test.out["sorted_slots"];
    if (test.tokens() == 0) seen.insert("no rows");
    if (slots == 1024) seen.insert("the most for one launch");
    if (slots > 100000) seen.insert("many slots");
    if (fields.block_size > 1 && fields.block_size % 2 == 1) seen.insert("an odd block");
    if (fields.num_experts == MOER_MAX_PLAN_EXPERTS) seen.insert("the most experts");
    if (fields.empty_slots == MOER_EMPTY_SLOTS_FIRST) seen.insert("empty slots first");
    if (!sorted) seen.insert("an output left out");
    if (sorted && sorted.rows < rows.usual) seen.insert("a short buffer");
    if (sorted.rows > rows.usual) seen.insert("a long buffer");
    if (sorted.stride > 1) seen.insert("a stride");
  }
  CHECK(seen.size() == 10);
}

TEST_CASE("one lost bit of a score, or of a logit, changes the set of picks in several cases") {
  int by_score = 0;
  int by_logit = 0;
  for (uint64_t seed = 1; seed <= 600; ++seed) {
    const Case test = make_case(seed, {.max_logits = 10000});
    for (int64_t row = 0; row < test.tokens(); ++row) {
      ScoredRow scored = score_row(test, test.in["logits"], row);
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
  constexpr moer_settings kSettings = 2 * MOER_SETTING_SPARSEMIXER - 1;
  uint64_t digest = 0;
  for (uint64_t seed = 1; seed <= 300; ++seed) {
    add_to_digest(
        digest,
        make_case(seed, {.uses = kit::kAllUses, .max_logits = 3000, .settings = kSettings}));
    add_to_digest(digest, draw_case<moer_plan_args>(seed, {.max_logits = 750}));
    add_to_digest(digest, draw_case<moer_combine_args>(seed, {.max_logits = 750}));
  }
  // Renew this number when the generator or the exact arithmetic changes on purpose.
  CHECK(digest == 10974995632906927146U);
}
