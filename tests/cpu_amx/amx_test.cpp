// cpu_amx's results and choices, on this CPU and on AMX.
#include <doctest/doctest.h>

#include <sstream>

#include "cpu_amx/environment.hpp"
#include "support/refusal.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

using conformance::GateForm;

void check_every_shape_of_product(const CpuPlugin& plugin) {
  for (const int64_t experts : {8, 16, 32, 48, 60, 160})
    plugin.route(gate_case({48, experts, 1000}));
  for (const int64_t tokens : {1, 2, 3, 16, 17, 97, 255, 257}) {
    plugin.route(gate_case({tokens, 128, 1024}));
  }
  plugin.route(gate_case({8, 256, 2048}));
  plugin.route(gate_case({130, 125, 2001, MOER_BF16, MOER_BF16, 3}));
  plugin.route(gate_case({120, 190, 1024, MOER_BF16, MOER_BF16, 1}), 4);
  plugin.route(gate_case({70, 16, MOER_MAX_HIDDEN_SIZE}));
}

void check_results() {
  for (const bool in_place : {false, true}) {
    INFO("in place: ", in_place);
    CpuPlugin plugin = cpu_amx();
    plugin.in_place = in_place;
    check_seeded_cases(plugin, 25);
    check_every_mix_of_types(plugin);
    check_every_way_to_share_the_work(plugin);
    check_every_shape_of_product(plugin);
    check_that_rows_stay_apart(plugin);
    check_that_f32_is_not_narrowed(plugin);
    check_the_gate_alone(plugin);
    check_workspace_is_bounded(plugin);
  }
}

uint64_t workspace_of(const CpuPlugin& plugin, const Case& test) {
  const conformance::Target target = plugin.target(test);
  return workspace_size(conformance::Call(test, target), target, test.tokens());
}

// Whether oneDNN's log has a product of this shape by this kernel.
bool ran(const std::string& log, const std::string& kernel, const std::string& shape) {
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (contains(line, "exec,cpu,matmul," + kernel + ",") && contains(line, shape)) return true;
  }
  return false;
}

constexpr const char* kPreparedShape = "64x512:512x128";

CpuPlugin reading_in_place(CpuPlugin plugin) {
  plugin.in_place = true;
  return plugin;
}

}  // namespace

TEST_CASE("child: results" * doctest::skip()) {
  check_results();
  if (const auto* counts = emulator_counts()) CHECK(counts->tile_products > 0);
}
TEST_CASE("on AMX, prepared and in place, it agrees with the reference") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  run_child("results", on_amx());
}
TEST_CASE("on AVX-512, prepared and in place, it agrees with the reference") {
  if (!has_avx512()) return skip("cpu_amx on AVX-512", "this CPU lacks it");
  check_results();
}

TEST_CASE("child: large products" * doctest::skip()) {
  cpu_amx().route(gate_case({64, 128, 512}));
  Case test = gate_case({256, 64, 2000});
  test.gate_form = GateForm::kInPlace;
  cpu_amx().route(test);
}
TEST_CASE("on AMX a large product takes oneDNN's kernels, unless the weight is in place") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  const std::string log = run_child("large products", on_amx({kVerbose}));
  CHECK_MESSAGE(ran(log, "brg:avx512_core_amx", kPreparedShape), log);
  CHECK_MESSAGE(!contains(log, "256x2000"), log);
}
TEST_CASE("on AMD's CPUs it takes oneDNN's bf16 kernels too") {
  if (!has_fast_dot_products())
    return skip("cpu_amx on AVX-512 bf16", "this is no AMD CPU with it");
  const std::string log = run_child("large products", {kVerbose});
  CHECK_MESSAGE(ran(log, "brg:avx512_core_bf16", kPreparedShape), log);
}

// Either side may be the packed one, end within a tile, or be shared among threads.
TEST_CASE("child: tiles" * doctest::skip()) {
  const CpuPlugin plugin = reading_in_place(cpu_amx());
  for (const int64_t experts : {15, 16, 17, 33, 48}) {
    for (const int64_t tokens : {3, 16, 17, 33, 49}) {
      for (const int64_t columns : {1, 32, 95}) {
        plugin.route(gate_case({tokens, experts, columns, MOER_BF16, MOER_BF16, tokens % 2}));
      }
    }
  }
  for (const int64_t tokens : {5, 16, 17, 40}) plugin.route(gate_case({tokens, 130, 4100}), 3);
  plugin.route(gate_case({256, 257, 1030}));  // in several runs of columns
  plugin.route(gate_case({256, 241, 1030}));

  // AMX rounds in its own way, which shows that it ran.
  const Case decode = gate_case({3, 32, 512});
  CHECK_FALSE((plugin.route(decode) ==
               reading_in_place(CpuPlugin(shipped_plugin("cpu_generic"))).route(decode)));
}
TEST_CASE("in place, AMX's tiles serve every edge of a product") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  run_child("tiles", on_amx());
}

// Where oneDNN has nothing to gain, cpu_amx is cpu_generic: the same bits from the same workspace.
TEST_CASE("child: as cpu_generic" * doctest::skip()) {
  const CpuPlugin generic(shipped_plugin("cpu_generic"));
  const auto check_same = [&](const CpuPlugin& plugin, const Case& test) {
    CHECK((plugin.route(test) == generic.route(test)));
    CHECK(workspace_of(plugin, test) == workspace_of(generic, test));
  };
  for (const GateForm form : {GateForm::kPrepared, GateForm::kInPlace}) {
    const auto large = [form](int64_t experts, moer_dtype dtype) {
      Case test = gate_case({128, experts, 2048, dtype, dtype});
      test.gate_form = form;
      return test;
    };
    check_same(cpu_amx(), large(64, MOER_F32));
    check_same(cpu_amx(), large(64, MOER_F16));
    check_same(cpu_amx(), large(8, MOER_BF16));
    check_same(cpu_amx({{"max_isa", "avx512"}}), large(64, MOER_BF16));
    Case exact = large(64, MOER_BF16);
    exact.exact_gate = true;
    check_same(cpu_amx(), exact);
    Case few_rows = gate_case({form == GateForm::kPrepared ? 7 : 2, 128, 2048});
    few_rows.gate_form = form;
    check_same(cpu_amx(), few_rows);
  }
}
TEST_CASE("other types, few experts or rows, max_isa and exact_gate take cpu_generic's kernel") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  run_child("as cpu_generic", on_amx());
}

TEST_CASE("child: auto" * doctest::skip()) {
  CHECK(cpu_amx().declines(true) == "");
  CHECK(std::string(cpu_amx().info().isa) == "amx");
  CHECK((cpu_amx().info().flags & MOER_INFO_BATCH_INVARIANT_GATE) == 0);
  check_holds(cpu_amx({{"max_isa", "avx512"}}).declines(true), "max_isa is avx512");
}
TEST_CASE("auto takes it on AMX") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  run_child("auto", on_amx());
}

TEST_CASE("without AMX it declines auto, and maps no oneDNN") {
  if (has_amx()) return skip("cpu_amx without AMX", "this CPU has it");
  check_holds(cpu_amx().declines(true), "this CPU has no AMX");
  run_child("declined");
}
TEST_CASE("child: declined" * doctest::skip()) {
  CHECK(cpu_amx().declines(true) != "");
  CHECK(!is_mapped("libmoednn"));
}

TEST_CASE("child: no use for oneDNN" * doctest::skip()) {
  CpuPlugin without_gate = cpu_amx();
  without_gate.named_uses = MOER_USE_PACKED;
  CpuPlugin exact = cpu_amx();
  exact.exact_gate = true;
  for (const CpuPlugin& plugin : {without_gate, exact}) {
    CHECK(plugin.declines(true) == "");
    CHECK(std::string(plugin.info().isa) == "avx512");
  }
  CHECK((exact.info().flags & MOER_INFO_BATCH_INVARIANT_GATE) != 0);
  CHECK(!is_mapped("libmoednn"));
  CHECK(!was_granted_amx());

  without_gate.named_uses = MOER_USE_HIDDEN_STATES;
  CHECK(without_gate.declines(true) == "");
  CHECK(was_granted_amx());
}
TEST_CASE("without a gate in uses, or with exact_gate, it maps no oneDNN and asks for no AMX") {
  if (!can_run_amx()) return skip("cpu_amx on AMX", kNoAmx);
  run_child("no use for oneDNN", on_amx());
}

TEST_CASE("a wrong or too low option is refused by name") {
  check_holds(cpu_amx({{"max_isa", "sse4"}}).declines(), "backend_options.max_isa is sse4");
  check_holds(cpu_amx({{"max_isa", "avx3"}}).declines(), "max_isa is avx3, wanted");
  check_holds(cpu_amx({{"threads", "2"}}).declines(), "backend_options.threads is unknown");
}

TEST_CASE("by name it runs if the CPU has AVX-512, and otherwise says what is missing") {
  if (has_avx512()) {
    CHECK(std::string(cpu_amx().info().isa) == (has_amx() ? "amx" : "avx512"));
  } else {
    check_holds(cpu_amx().declines(), "needs AMX or AVX-512, and this CPU has only");
    CHECK_THROWS_WITH(cpu_amx().route(gate_case({1, 1, 1})), cpu_amx().declines().c_str());
  }
}

}  // namespace moe_router::test
