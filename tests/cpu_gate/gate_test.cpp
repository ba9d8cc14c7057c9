// cpu_generic's gate, on each instruction set that this machine has.
#include <doctest/doctest.h>

#include <cmath>

#include "cpu_gate/checks.hpp"
#include "reference/route.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

using conformance::Tensor;

// Each instruction set, with whether the CPU has it. The plugin is not asked.
std::vector<std::pair<std::string, bool>> instruction_sets() {
#if defined(__x86_64__)
  return {{"scalar", true},
          {"sse4", __builtin_cpu_supports("sse4.2")},
          {"avx2", __builtin_cpu_supports("avx2")},
          {"avx512", __builtin_cpu_supports("avx512bw")}};
#elif defined(__aarch64__)
  return {{"scalar", true}, {"neon", true}};
#else
  return {{"scalar", true}};
#endif
}

template <class Check>
void on_each_isa(const Check& check) {
  for (const auto& set : instruction_sets()) {
    INFO("max_isa: ", set.first);
    if (set.second) check(Subject(shipped_plugin("cpu_generic"), {{"max_isa", set.first}}));
  }
}

// The order of docs/gate.md.
float ordered_sum(const Case& test, int64_t row, int64_t expert, bool fused) {
  const conformance::Inputs& in = test.in;
  float total = 0;
  for (int64_t first = 0; first < in["gate_weight"].columns; first += 256) {
    float sum = 0;
    for (int64_t i = first; i < std::min(first + 256, in["gate_weight"].columns); ++i) {
      const float hidden = in["hidden_states"].number(row, i);
      const float weight = in["gate_weight"].number(expert, i);
      sum = fused ? std::fma(hidden, weight, sum) : hidden * weight + sum;
    }
    total += sum;
  }
  return in["gate_bias"] ? total + in["gate_bias"].number(expert) : total;
}

}  // namespace

TEST_CASE("the tests here run on every instruction set") {
  on_each_isa(
      [](const Subject& subject) { CHECK(subject.info().isa == subject.options[0].second); });
  for (const auto& [isa, present] : instruction_sets()) {
    if (!present) skip("cpu_generic's gate on " + isa, "this CPU lacks it");
  }
}

TEST_CASE("seeded cases with a gate agree with the reference") {
  on_each_isa([](const Subject& subject) { check_seeded_cases(subject, 40); });
}
TEST_CASE("any types and strides go together") { on_each_isa(check_every_mix_of_types); }
TEST_CASE("threads may share rows, experts or both") {
  on_each_isa(check_every_way_to_share_the_work);
}
TEST_CASE("NaN and infinity stay in their own row") { on_each_isa(check_that_rows_stay_apart); }
TEST_CASE("f32 inputs keep all their bits") { on_each_isa(check_that_f32_is_not_narrowed); }
TEST_CASE("the workspace never falls, and stops growing") {
  on_each_isa(check_workspace_is_bounded);
}

TEST_CASE("every tile shape sums in the documented order") {
  std::vector<Shape> shapes;
  for (const moer_dtype dtype : {MOER_F32, MOER_BF16, MOER_F16}) {
    for (const int64_t experts : {1, 8, 17, 56, 72})
      shapes.push_back({1, experts, 2819, dtype, dtype});
    for (const int64_t tokens : {2, 11, 23, 59})
      shapes.push_back({tokens, 40, 301, dtype, dtype, 1});
    shapes.push_back({3, 3, 2100, dtype, dtype});
  }
  for (const Shape& shape : shapes) {
    const Case test = gate_case(shape);
    on_each_isa([&](const Subject& subject) {
      // Products of 16-bit numbers are exact, so there it is all one whether they are fused.
      const std::string& isa = subject.options[0].second;
      const bool fused = shape.weight != MOER_F32 || (isa != "scalar" && isa != "sse4");
      const Tensor logits = subject.route(test);
      for (int64_t row = 0; row < shape.tokens; ++row) {
        for (int64_t expert = 0; expert < shape.experts; ++expert) {
          REQUIRE(logits.number(row, expert) == ordered_sum(test, row, expert, fused));
        }
      }
    });
  }
}

TEST_CASE("a row's logits depend on neither the batch nor the threads") {
  const Shape shape{66, 70, 600, MOER_F32, MOER_F32};
  on_each_isa([&](const Subject& subject) {
    CHECK((subject.info().flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0);
    const Tensor all = subject.route(gate_case(shape));
    for (const auto& [tokens, workers] : {std::pair{1, 1}, {7, 1}, {50, 2}, {66, 2}}) {
      Shape fewer = shape;
      fewer.tokens = tokens;
      const Tensor some = subject.route(gate_case(fewer), workers);
      CHECK(std::equal(some.bytes.begin(), some.bytes.end(), all.bytes.begin()));
    }
  });
}

TEST_CASE("the longest rows stay within the documented bound") {
  // One running sum would lose every one of the small terms, which is 128 times the bound.
  Case test = gate_case({2, 1, MOER_MAX_HIDDEN_SIZE});
  for (int64_t i = 0; i < MOER_MAX_HIDDEN_SIZE; ++i) {
    test.in["gate_weight"].set_number(0, i, i == 0 ? 1 : 0x1p-24F);
    test.in["hidden_states"].set_number(0, i, 1);
  }
  const double exact = conformance::gate_row(test.in, 0)[0].value;
  on_each_isa([&](const Subject& subject) {
    CHECK(std::abs(subject.route(test).number(0, 0) - exact) <= (257 + 256) * 0x1p-24 * exact);
  });
}

TEST_CASE("subnormal inputs count, whatever mode the pool's threads are in") {
  Case test = gate_case({64, 64, 1024, MOER_F32, MOER_F32});
  for (int64_t i = 0; i < 1024; ++i) {
    test.in["hidden_states"].set_number(63, i, 0x1p-140F);
    for (int expert = 0; expert < 64; ++expert)
      test.in["gate_weight"].set_number(expert, i, 0x1p30F);
  }
  on_each_isa(
      [&](const Subject& subject) { CHECK(subject.route(test, 2).number(63, 0) == 0x1p-100F); });
}

}  // namespace moe_router::test
