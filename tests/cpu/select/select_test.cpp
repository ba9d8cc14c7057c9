// The kernel's own methods, which conformance reaches only by chance, on each instruction set.
#include <doctest/doctest.h>
#include <pthread.h>

#include <algorithm>

#include "cases/generate.hpp"
#include "cases/typical.hpp"
#include "cpu/isa.hpp"
#include "cpu/select/served.hpp"
#include "cpu/select/usable_isas.hpp"
#include "suite/host_target.hpp"
#include "support/skip.hpp"

namespace moe_router::simd {
namespace {

using conformance::Case;
using conformance::Random;

constexpr int64_t kTokens = 53;  // several tiles, and a part of one

Router router_for(const Case& test, Isa isa) {
  Config config(test.routing);
  config.set("backend", "cpu_generic")
      .set("threads", "1")
      .set("backend_options.max_isa", name_of(isa));
  return Router(config);
}

// The reference judges the first instruction set, and the others must equal that one.
void check_everywhere(const Case& test) {
  std::optional<conformance::Outputs> judged;
  for (const Isa isa : usable_isas()) {
    INFO(std::string(name_of(isa)), "\n", test.describe());
    const Router router = router_for(test, isa);
    const conformance::Target target = conformance::host_target(router);
    const conformance::Call call(test, target);
    call.run();
    if (judged && call.outputs() == *judged && call.damage().empty()) continue;
    const conformance::Verdict verdict = call.judge();
    REQUIRE_MESSAGE(verdict.level == conformance::Level::kIdentical, verdict.difference);
    judged = call.outputs();
  }
}

void check_hard_cases(const moer_routing& routing, int cases, moer_uses always = 0) {
  for (int seed = 1; seed <= cases; ++seed) {
    check_everywhere(
        conformance::make_case(seed, {.uses = kServes.uses,
                                      .always = always,
                                      .routing = routing,
                                      .tokens = seed % 4 == 0 ? seed % 3 + 1 : kTokens}));
  }
}

moer_routing biased(int experts, int top_k, moer_scoring_func scoring_func = MOER_SCORING_SIGMOID) {
  moer_routing routing = conformance::plain_routing(experts, top_k, scoring_func);
  routing.use_correction_bias = 1;
  return routing;
}

moer_routing grouped(moer_routing routing, int groups, int kept,
                     moer_group_score score = MOER_GROUP_SCORE_TOP2_SUM) {
  routing.num_expert_group = groups;
  routing.topk_group = kept;
  routing.group_score = score;
  return routing;
}

std::vector<moer_routing> screened_settings() {
  return {biased(256, 8),
          biased(70, 4),
          biased(300, 22),
          biased(130, 6, MOER_SCORING_SQRTSOFTPLUS),
          grouped(biased(256, 8), 8, 4),
          grouped(biased(192, 5, MOER_SCORING_SQRTSOFTPLUS), 6, 3, MOER_GROUP_SCORE_MAX),
          grouped(biased(256, 8), 128, 40)};
}

TEST_CASE("the screen changes no bit on usual, skewed and saturated input") {
  struct Spread {
    float mean, deviation;
  };
  Random random(1);
  for (const moer_routing& routing : screened_settings()) {
    for (const Spread logits : {Spread{0, 1}, {-8, 3}, {-80, 5}, {20, 5}}) {
      for (const Spread bias : {Spread{0, 0.05F}, {7, 0.1F}, {0, 0}}) {
        const moer_dtype dtype = random.one_of({MOER_BF16, MOER_F16, MOER_F32});
        Case test = conformance::typical_case(1, routing, {kTokens, dtype});
        test.in["logits"] = normal(random, test.in["logits"], logits.deviation, logits.mean);
        test.in["correction_bias"] =
            normal(random, test.in["correction_bias"], bias.deviation, bias.mean);
        check_everywhere(test);
      }
    }
  }
}

// A bias cancels each expert's score, so estimates err in all directions about one key.
TEST_CASE("the screen changes no bit where keys are closer than its estimates can tell") {
  Random random(2);
  for (const moer_routing& routing : screened_settings()) {
    for (const float spread : {1e-6F, 1e-4F, 3e-4F, 1e-3F, 1e-2F}) {
      Case test = conformance::typical_case(1, routing, {kTokens, MOER_F32});
      for (int expert = 0; expert < routing.num_experts; ++expert) {
        const float z = 3 * random.normal();
        test.in["correction_bias"].set_number(expert, 0,
                                              -kit::Exact::score(routing.scoring_func, z));
        for (int64_t row = 0; row < kTokens; ++row) {
          test.in["logits"].set_number(row, expert, z + spread * random.normal());
        }
      }
      check_everywhere(test);
    }
  }
}

TEST_CASE("picks that share a vector lane are all found") {
  for (const moer_routing& routing : screened_settings()) {
    Case test = conformance::typical_case(3, routing, {kTokens, MOER_F32});
    conformance::Tensor& logits = test.in["logits"];
    for (int64_t row = 0; row < kTokens; row += 3) {
      for (int64_t expert = row % 16; expert < routing.num_experts; expert += 16) {
        logits.set_number(row, expert, 6 + logits.number(row, expert));
      }
    }
    check_everywhere(test);
  }
}

// In one row, the runner-up lacks only the last bit of the last pick, and has the lower id.
TEST_CASE("a close cut is found in each row of a short tile") {
  for (const int top_k : {1, 2, 3, 4, 8}) {
    const moer_routing routing = conformance::plain_routing(40, top_k, MOER_SCORING_SOFTMAX);
    for (int64_t tokens = 1; tokens <= 9; ++tokens) {
      for (int64_t row = 0; row < tokens; ++row) {
        Case test = conformance::typical_case(tokens, routing, {tokens, MOER_F32});
        conformance::Tensor& logits = test.in["logits"];
        logits.set_number(row, 0, 8);
        logits.set_number(row, 39, 8 + 0x1p-20F);
        for (int i = 1; i < top_k; ++i) logits.set_number(row, i, static_cast<float>(8 + i));
        check_everywhere(test);
      }
    }
  }
}

TEST_CASE("a batch may mix screened, exact, forced and padded rows") {
  for (const moer_routing& routing : screened_settings()) {
    check_hard_cases(
        routing, 6,
        MOER_USE_BIAS_INDEX | MOER_USE_FORCED_IDS | MOER_USE_FORCED_MASK | MOER_USE_PADDING_MASK);
    check_hard_cases(routing, 4, MOER_USE_BIAS_INDEX | MOER_USE_IMAGE_BIAS | MOER_USE_TOKEN_TABLE);
  }
}

TEST_CASE("any number of groups gives the reference's bits") {
  for (const moer_group_score score : {MOER_GROUP_SCORE_MAX, MOER_GROUP_SCORE_TOP2_SUM}) {
    for (const auto& [experts, groups, kept] : {std::array{256, 128, 4},
                                                {256, 128, 127},
                                                {256, 256, 9},
                                                {210, 70, 7},
                                                {250, 50, 3},
                                                {160, 40, 20}}) {
      check_hard_cases(grouped(biased(experts, 8), groups, kept, score), 4);
      check_hard_cases(grouped(conformance::plain_routing(experts, 8, MOER_SCORING_SOFTMAX), groups,
                               kept, score),
                       4);
    }
  }
}

TEST_CASE("a large top_k gives the reference's bits on short and long rows") {
  for (const int top_k : {17, 32, 33, 64}) {
    for (const int experts : {64, 200, 1100}) {
      check_hard_cases(biased(experts, top_k), 4);
      check_hard_cases(conformance::plain_routing(experts, top_k, MOER_SCORING_SOFTMAX), 4);
    }
  }
}

// Runs the call on a stack of known bytes, and sees how many of them changed.
[[maybe_unused]] size_t stack_used_by(const Router& router, const moer_route_args& args) {
  constexpr unsigned char kUntouched = 0xA5;
  std::vector<unsigned char> stack(1 << 20, kUntouched);
  struct Job {
    const moer_router* router;
    const moer_route_args* args;
    moer_status status;
    const unsigned char* start;
  } job{router.get(), &args, MOER_OK, nullptr};
  const auto run = [](void* context) -> void* {
    auto& own = *static_cast<Job*>(context);
    own.start = static_cast<const unsigned char*>(__builtin_frame_address(0));
    own.status = moer_route(own.router, own.args, nullptr);
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_t thread{};
  REQUIRE(pthread_attr_init(&attributes) == 0);
  REQUIRE(pthread_attr_setstack(&attributes, stack.data(), stack.size()) == 0);
  REQUIRE(pthread_create(&thread, &attributes, run, &job) == 0);
  REQUIRE(pthread_join(thread, nullptr) == 0);
  pthread_attr_destroy(&attributes);
  REQUIRE(job.status == MOER_OK);
  return job.start -
         &*std::ranges::find_if(stack, [](unsigned char byte) { return byte != kUntouched; });
}

TEST_CASE("a call takes under 16 KiB of stack at any top_k") {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(NDEBUG)
  test::skip("the stack's size", "sanitizers and debug builds make frames larger");
#else
  size_t most = 0;
  for (const int top_k : {8, 16, 32, 64}) {
    moer_routing ratios = biased(1024, top_k);
    ratios.renormalize = 1;
    ratios.renormalize_epsilon = 0;
    for (const moer_routing& routing :
         {conformance::plain_routing(2048, top_k, MOER_SCORING_SOFTMAX),
          grouped(biased(1024, top_k), 128, 64), ratios}) {
      const Case test = conformance::typical_case(1, routing, {16, MOER_F32});
      for (const Isa isa : usable_isas()) {
        const Router router = router_for(test, isa);
        const conformance::Target target = conformance::host_target(router);
        const conformance::Call call(test, target);
        call.run();  // the loader binds symbols on a first call, with a large frame of its own
        most = std::max(most, stack_used_by(router, call.args()));
      }
    }
  }
  CHECK(most < 16 * 1024);
#endif
}

}  // namespace
}  // namespace moe_router::simd
