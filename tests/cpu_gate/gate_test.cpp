// cpu_generic's gate, on each instruction set that this machine has.
#include <doctest/doctest.h>

#include <cmath>
#include <utility>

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

// Prepared, and in place.
template <class Check>
void on_each_isa(const Check& check) {
  for (const auto& set : instruction_sets()) {
    if (!set.second) continue;
    CpuPlugin plugin(shipped_plugin("cpu_generic"), {{"max_isa", set.first}});
    for (const bool in_place : {false, true}) {
      INFO("max_isa: ", set.first, ", in place: ", in_place);
      plugin.in_place = in_place;
      check(plugin);
    }
  }
}

bool fuses(const CpuPlugin& plugin) {
  const std::string& isa = plugin.options[0].second;
  return isa != "scalar" && isa != "sse4";
}

// The documented order, with each product rounded before it is added.
std::vector<float> unfused_logits(const conformance::GateInputs& in) {
  std::vector<float> logits;
  for (int64_t row = 0; row < in.hidden_states.rows; ++row) {
    for (int64_t expert = 0; expert < in.weight.rows; ++expert) {
      float total = 0, sum = 0;
      for (int64_t i = 0; i < in.weight.columns; ++i) {
        if (i % 256 == 0) total += std::exchange(sum, 0.0F);
        sum += in.hidden_states.number(row, i) * in.weight.number(expert, i);
      }
      logits.push_back(total + sum + (in.bias ? in.bias.number(expert) : 0));
    }
  }
  return logits;
}

CpuPlugin exact(CpuPlugin plugin) {
  plugin.exact_gate = true;
  return plugin;
}

}  // namespace

TEST_CASE("the tests here run on every instruction set") {
  on_each_isa(
      [](const CpuPlugin& plugin) { CHECK(plugin.info().isa == plugin.options[0].second); });
  for (const auto& [isa, present] : instruction_sets()) {
    if (!present) skip("cpu_generic's gate on " + isa, "this CPU lacks it");
  }
}

TEST_CASE("seeded cases with a gate agree with the reference") {
  on_each_isa([](const CpuPlugin& plugin) { check_seeded_cases(plugin, 30); });
}
TEST_CASE("any types and strides go together") { on_each_isa(check_every_mix_of_types); }
TEST_CASE("threads may share rows, experts or both") {
  on_each_isa(check_every_way_to_share_the_work);
}
TEST_CASE("a batch may end in a block of one long row") {
  on_each_isa([](const CpuPlugin& plugin) { plugin.route(gate_case({25, 8, 16390}), 3); });
}
TEST_CASE("NaN and infinity stay in their own row") { on_each_isa(check_that_rows_stay_apart); }
TEST_CASE("f32 inputs keep all their bits") { on_each_isa(check_that_f32_is_not_narrowed); }
TEST_CASE("the gate alone gives the logits that route does") { on_each_isa(check_the_gate_alone); }
TEST_CASE("the workspace never falls, and stops growing") {
  on_each_isa(check_workspace_is_bounded);
}

TEST_CASE("every tile shape sums in the documented order") {
  std::vector<Shape> shapes;
  for (const moer_dtype dtype : {MOER_F32, MOER_BF16, MOER_F16}) {
    for (const int64_t experts : {1, 8, 17, 56, 72}) {
      shapes.push_back({1, experts, 2819, dtype, dtype});
    }
    for (const int64_t tokens : {2, 3, 4, 7, 11, 16, 23, 59}) {
      shapes.push_back({tokens, 40, 301, dtype, dtype, 1});
    }
    for (const int64_t hidden_size : {512, 700, 1023, 1025}) {
      shapes.push_back({1, 7, hidden_size, dtype, dtype, 3});
      shapes.push_back({2, 20, hidden_size, dtype, dtype});
    }
    shapes.push_back({30, 530, 70, dtype, dtype});  // more experts than go at a time
    for (const moer_dtype weight : {MOER_F32, MOER_BF16}) {
      shapes.push_back({1, 6, 2048, dtype, weight});
    }
    shapes.push_back({3, 20, 7168, dtype, dtype});  // padded to four rows
    // Longer than the hidden states that are staged at once.
    shapes.push_back({1, 2, 34000, dtype, dtype});
    shapes.push_back({3, 3, 8300, dtype, dtype});
    shapes.push_back({13, 18, 2100, dtype, dtype});
  }
  for (const Shape& shape : shapes) {
    const Case test = gate_case(shape);
    const std::vector<float> fused = conformance::exact_logits(test.in).numbers();
    const std::vector<float> unfused = unfused_logits(test.in);
    on_each_isa([&](const CpuPlugin& plugin) {
      const std::vector<float>& wanted = fuses(plugin) ? fused : unfused;
      REQUIRE_MESSAGE((plugin.route(test).numbers() == wanted), test.describe());
    });
  }
}

TEST_CASE("with exact_gate, every instruction set and pair of types sums in that order") {
  // The verdict of such a case requires the reference's bits.
  on_each_isa([](const CpuPlugin& plugin) { check_every_mix_of_types(exact(plugin)); });
}

TEST_CASE("with exact_gate, a product of 16-bit numbers that overflows is still fused") {
  Case test = gate_case({1, 1, 2});
  test.in["hidden_states"].set_number(0, 0, -0x1.8p63F);
  test.in["hidden_states"].set_number(0, 1, 0x1p64F);
  for (const int column : {0, 1}) test.in["gate_weight"].set_number(0, column, 0x1p64F);
  on_each_isa(
      [&](const CpuPlugin& plugin) { CHECK(exact(plugin).route(test).number(0, 0) == 0x1p126F); });
}

TEST_CASE("with exact_gate, the logits are those that release 0.1.0 gave on AVX2") {
  const std::vector<float> released{0x1.4dab80p+8F,  0x1.2ea350p+6F, -0x1.708114p+6F,
                                    -0x1.46e23ep+7F, 0x1.da627ep+7F, 0x1.2ff12ap+7F,
                                    -0x1.7d1088p+5F, -0x1.2d218ep+7F};
  const auto value = [](int64_t index) { return static_cast<float>(index % 2003 - 1001) / 1001; };
  Case test = gate_case({2, 4, 1001, MOER_F32, MOER_F32, 1});
  for (int64_t i = 0; i < 1001; ++i) {
    for (int row = 0; row < 2; ++row)
      test.in["hidden_states"].set_number(row, i, value(row * 101 + i * 7919));
    for (int row = 0; row < 4; ++row)
      test.in["gate_weight"].set_number(row, i, value(row * 307 + i * 7919));
  }
  for (int64_t i = 0; i < 4; ++i) test.in["gate_bias"].set_number(i, 0, value(i * 7919));
  on_each_isa(
      [&](const CpuPlugin& plugin) { CHECK((exact(plugin).route(test).numbers() == released)); });
}

TEST_CASE("a weight in place is read at any alignment, and anew on each call") {
  CpuPlugin plugin(shipped_plugin("cpu_generic"));
  plugin.in_place = true;
  for (const int64_t tokens : {1, 40}) {
    Case test = plugin.adapted(gate_case({tokens, 20, 333}));
    test.in["gate_weight"].edge = conformance::Edge::kElementAligned;
    const conformance::Target target = plugin.target(test);
    conformance::Call call(test, target);
    call.run();
    const float before = call.outputs()["logits_out"].number(0, 19);
    test.in["gate_weight"].set_number(19, 332, 64);
    call.reload(test);
    call.run();
    require_identical(call.judge(), test);
    CHECK(call.outputs()["logits_out"].number(0, 19) != before);
  }
}

TEST_CASE("a row's logits depend on neither the batch nor the threads") {
  const Shape shape{66, 70, 600, MOER_F32, MOER_F32};
  on_each_isa([&](const CpuPlugin& plugin) {
    CHECK((plugin.info().flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0);
    const Tensor all = plugin.route(gate_case(shape));
    for (const auto& [tokens, workers] : {std::pair{1, 1}, {7, 1}, {50, 2}, {66, 2}}) {
      Shape fewer = shape;
      fewer.tokens = tokens;
      const Tensor some = plugin.route(gate_case(fewer), workers);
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
  on_each_isa([&](const CpuPlugin& plugin) {
    CHECK(std::abs(plugin.route(test).number(0, 0) - exact) <= (257 + 256) * 0x1p-24 * exact);
  });
}

TEST_CASE("a bf16 gate keeps subnormal sums, which the CPU's dot products would flush") {
  CpuPlugin plugin(shipped_plugin("cpu_generic"));
  SUBCASE("in place") { plugin.in_place = true; }
  SUBCASE("prepared") { plugin.in_place = false; }
  for (const auto& [hidden, weight] : {std::pair{0x1p-130F, 0x1p20F},
                                       {0x1p20F, 0x1p-130F},
                                       {0x1p-70F, 0x1p-70F},
                                       {0x1p-56F, 0x1p-56F}}) {
    Case test = gate_case({40, 70, 600});
    for (int64_t i = 0; i < 600; ++i) {
      test.in["hidden_states"].set_number(39, i, i == 599 ? hidden : 0);
      test.in["gate_weight"].set_number(69, i, i == 599 ? weight : 0);
    }
    const Tensor logits = plugin.route(test);
    CHECK(logits.number(39, 69) == hidden * weight);
    if (plugin.info().isa != std::string("avx512")) continue;
    CHECK((logits.numbers() == conformance::exact_logits(test.in).numbers()));
  }
}

TEST_CASE("subnormal inputs count, whatever mode the pool's threads are in") {
  Case test = gate_case({64, 64, 1024, MOER_F32, MOER_F32});
  for (int64_t i = 0; i < 1024; ++i) {
    test.in["hidden_states"].set_number(63, i, 0x1p-140F);
    for (int expert = 0; expert < 64; ++expert)
      test.in["gate_weight"].set_number(expert, i, 0x1p30F);
  }
  on_each_isa(
      [&](const CpuPlugin& plugin) { CHECK(plugin.route(test, 2).number(63, 0) == 0x1p-100F); });
}

}  // namespace moe_router::test
