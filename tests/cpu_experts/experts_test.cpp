// cpu_generic's experts, on each instruction set that this machine has.
#include <doctest/doctest.h>

#include <algorithm>

#include "cases/generate.hpp"
#include "cpu_experts/layers.hpp"
#include "support/cpu.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

using conformance::Tensor;

CpuPlugin generic(const std::string& max_isa) {
  return CpuPlugin(shipped_plugin("cpu_generic"), {{"max_isa", max_isa}});
}

// Those with a fused multiply-add. The plugin is not asked.
std::vector<std::string> fusing_isas() {
#if defined(__aarch64__)
  return {"neon"};
#else
  std::vector<std::string> isas;
  if (cpu_has("avx2")) isas.emplace_back("avx2");
  if (cpu_has("avx512bw")) isas.emplace_back("avx512");
  if (cpu_has("avx512_bf16") && cpu_has("AuthenticAMD")) isas.emplace_back("avx512_bf16");
  return isas;
#endif
}

// Without the reference, which is slow.
Tensor output_of(const CpuPlugin& plugin, const ExpertsCase& test, int workers = 1) {
  const conformance::Target target = with_workers(plugin.Subject::target(test), workers);
  const conformance::CallOf<moer_experts_args> call(test, target);
  call.run();
  REQUIRE(call.damage() == "");
  return call.outputs()["output"];
}

bool starts_with(const Tensor& all, const Tensor& some) {
  return std::equal(some.bytes.begin(), some.bytes.end(), all.bytes.begin());
}

// The first `tokens` of a case with one slot for each.
ExpertsCase first_tokens(ExpertsCase test, int64_t tokens) {
  for (Tensor* tensor :
       {&test.in["hidden_states"], &test.in["ids"], &test.in["weights"], &test.out["output"]}) {
    tensor->bytes.resize(tensor->bytes.size() / tensor->rows * tokens);
    tensor->rows = tokens;
  }
  return test;
}

// Each count of rows has its own kernel or mix of tiles. All must give the bits of the largest.
void check_counts_of_rows(const LayerShape& shape, const std::vector<int64_t>& counts) {
  if (fusing_isas().empty()) return skip("the experts' vector code", "this CPU has no FMA");
  const ExpertsCase test = layer_case(shape, {counts.back()});
  const Tensor all = run_experts(generic(fusing_isas().front()), test);
  for (const std::string& isa : fusing_isas()) {
    for (const int64_t rows : counts) {
      INFO(shape.format, " on ", isa, ", ", rows, " rows");
      CHECK(starts_with(all, output_of(generic(isa), first_tokens(test, rows))));
    }
  }
}

// The tasks of each parallel_for of a call.
std::vector<int64_t> count_tasks(const ExpertsCase& test, int workers) {
  std::vector<int64_t> counts;
  const auto in_turn = [](void* log, int64_t tasks, moer_task_fn run, void* context) {
    static_cast<std::vector<int64_t>*>(log)->push_back(tasks);
    for (int64_t task = 0; task < tasks; ++task) run(context, task, 0);
  };
  const moer_thread_pool pool{sizeof(pool), &counts, in_turn, workers};
  conformance::Target target = CpuPlugin(shipped_plugin("cpu_generic")).Subject::target(test);
  target.pool = &pool;
  conformance::CallOf<moer_experts_args>(test, target).run();
  return counts;
}

// Every expert shares one matrix, which saves drawing them.
ExpertsCase with_experts(ExpertsCase test, int64_t experts) {
  for (conformance::Projection& projection : test.projections) {
    for (conformance::Stack& stack : projection.parts) {
      stack.shape[0] = experts;
      stack.strides[0] = 0;
    }
  }
  return test;
}

}  // namespace

TEST_CASE("the tests here run on every instruction set") {
#if defined(__x86_64__)
  for (const std::string isa : {"avx2", "avx512", "avx512_bf16"}) {
    if (std::ranges::count(fusing_isas(), isa) == 0)
      skip("the experts on " + isa, "this CPU lacks it");
  }
#endif
  CHECK((generic("scalar").info().flags & MOER_INFO_BATCH_INVARIANT_EXPERTS) != 0);
}

TEST_CASE("seeded cases agree with the reference, on any number of threads") {
  std::vector<std::string> isas = fusing_isas();
  isas.emplace_back("scalar");
  if (cpu_has("sse4_2")) isas.emplace_back("sse4");
  for (int seed = 1; seed <= 60; ++seed) {
    const ExpertsCase test = conformance::draw_case<moer_experts_args>(seed, {});
    for (const std::string& isa : isas) {
      INFO(isa, ": ", test.describe());
      CHECK((run_experts(generic(isa), test) == output_of(generic(isa), test, 2 + seed % 7)));
    }
  }
}

TEST_CASE("a token has the same bits in a group of any size, on every instruction set that fuses") {
  std::vector<int64_t> counts(39);
  std::ranges::generate(counts, [next = 0]() mutable { return ++next; });
  for (const kit::WeightFormat& format : kit::kWeightFormats) {
    check_counts_of_rows({format.name, 562, 82}, counts);
  }
  for (const char* format : {"bf16", "fp8-block", "nvfp4"}) {
    check_counts_of_rows(
        {.format = format, .hidden_size = 530, .intermediate_size = 34, .hidden = MOER_F16},
        {1, 2, 3, 4, 5, 8, 9, 27});
  }
}

TEST_CASE("so it has where rows are longer than what is staged or scaled at once") {
  for (const char* format : {"f32", "bf16", "mxfp8", "int4", "nvfp4"}) {
    check_counts_of_rows({format, 9058, 18}, {1, 4, 8, 16, 24, 25});
  }
}

TEST_CASE("so it has where rows are whole chunks, which a token or two read in order") {
  for (const auto& [hidden, intermediate] :
       {std::pair{256, 768}, {1280, 256}, {512, 520}, {4352, 48}, {7168, 112}, {40960, 16}}) {
    check_counts_of_rows({"bf16", hidden, intermediate}, {1, 2, 3});
  }
  const ExpertsCase mixed = layer_case({"bf16", 768, 512, 4}, {1, 2, 5, 1});
  const CpuPlugin plugin(shipped_plugin("cpu_generic"));
  CHECK((run_experts(plugin, mixed) == output_of(plugin, mixed, 3)));
}

TEST_CASE("so it has with transposed weights, whose few rows take wide jobs") {
  for (const char* format : {"f32", "f16", "bf16"}) {
    check_counts_of_rows({format, 2320, 48, 1, true}, {1, 3, 8, 9, 26});
    check_counts_of_rows({format, 40, 2320, 1, true}, {1, 8, 9});
    check_counts_of_rows({format, 301, 77, 1, true}, {1, 14});
  }
  // On average the groups are small, but one is not.
  const ExpertsCase uneven = layer_case({"bf16", 640, 608, 4, true}, {1, 20, 1, 1});
  const CpuPlugin plugin(shipped_plugin("cpu_generic"));
  CHECK((run_experts(plugin, uneven) == output_of(plugin, uneven, 3)));
}

TEST_CASE("groups, waves and passes end anywhere") {
  const CpuPlugin plugin(shipped_plugin("cpu_generic"));
  const ExpertsCase test = layer_case({"mxfp4", 66, 34, 5}, {257, 0, 1800, 2100, 1});
  const Tensor all = run_experts(plugin, test, 3);
  for (const int64_t tokens : {256, 2048, 2049, 4096, 4097}) {
    CHECK(starts_with(all, output_of(plugin, first_tokens(test, tokens))));
  }
}

TEST_CASE("64 threads all have work at one token, and where one expert takes every slot") {
  for (const char* format : {"bf16", "mxfp4"}) {
    ExpertsCase test = with_experts(layer_case({format, 1024, 512}, {1}), 32);  // granite's
    test.in["ids"] = Tensor::matrix(MOER_I32, 1, 8);
    test.in["weights"] = Tensor::matrix(MOER_F32, 1, 8);
    for (int slot = 0; slot < 8; ++slot) {
      test.in["ids"].set_integer(0, slot, 3 * slot);
      test.in["weights"].set_number(0, slot, 0.125F);
    }
    CHECK(count_tasks(test, 64) == std::vector<int64_t>{64, 64});
  }
  for (const int64_t rows : {8, 128, 2048}) {
    const std::vector<int64_t> tasks = count_tasks(layer_case({"bf16", 512, 512}, {rows}), 64);
    REQUIRE(tasks.size() >= 2);
    CHECK(tasks[0] == 64);
    CHECK(tasks[1] == 64);
  }
}

TEST_CASE("the workspace never falls, and stops growing at 4096 tokens") {
  const ExpertsCase test = layer_case({"bf16", 300, 100, 3}, {1});
  const conformance::Target target = with_workers(generic("scalar").Subject::target(test), 4);
  const conformance::CallOf<moer_experts_args> call(test, target);
  const auto size_for = [&](int64_t tokens) {
    moer_experts_args args = call.args();
    moer_tensor ids = *args.ids;
    ids.shape[0] = tokens;
    args.ids = &ids;
    auto query = kit::sized<moer_call_workspace_args>();
    query.operation = "experts";
    query.call = &args;
    target.call_workspace(query);
    return query.size;
  };
  for (int64_t tokens = 1; tokens < 4096; ++tokens)
    REQUIRE(size_for(tokens) <= size_for(tokens + 1));
  CHECK(size_for(4095) < size_for(4096));
  CHECK(size_for(4096) == size_for(1 << 24));
}

}  // namespace moe_router::test
