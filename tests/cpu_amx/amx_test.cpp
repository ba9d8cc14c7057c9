// cpu_amx where this CPU can run it, and its any-CPU twin everywhere.
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cpu_gate/checks.hpp"
#include "support/paths.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

namespace fs = std::filesystem;

bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}
bool is_mapped(std::string_view name) { return contains(read_file("/proc/self/maps"), name); }
bool cpu_has(const std::string& flag) { return contains(read_file("/proc/cpuinfo"), " " + flag); }
int64_t thread_count() { return std::distance(fs::directory_iterator("/proc/self/task"), {}); }

Subject real(const conformance::BackendOptions& options = {}) {
  return Subject(shipped_plugin("cpu_amx"), options);
}

// Linux lists these flags only if it supports them. The plugin is never asked what the CPU has.
bool has_avx512() { return cpu_has("avx512bw"); }
bool has_amx() { return cpu_has("amx_bf16"); }

// The real plugin if this CPU can run it.
Subject best() { return has_avx512() ? real() : Subject(MOER_ANY_CPU_PLUGIN); }

template <class Check>
void on_each_plugin(const Check& check) {
  std::vector<Subject> all{Subject(MOER_ANY_CPU_PLUGIN)};
  if (has_avx512()) all.push_back(real());
  if (has_amx()) all.push_back(real({{"max_isa", "avx512"}}));
  for (const Subject& subject : all) {
    INFO("isa: ", std::string(subject.info().isa));
    check(subject);
  }
}

void route_through_onednn() { best().route(gate_case({64, 64, 64})); }

// Runs one of the "child:" cases in a new process, and returns what it printed.
std::string run_child(const std::string& name, const std::vector<std::string>& environment = {}) {
  const Finished child = run(
      {fs::read_symlink("/proc/self/exe"), "--no-skip", "--test-case=child: " + name}, environment);
  REQUIRE_MESSAGE(child.exit_code == 0, child.out, child.err);
  REQUIRE_MESSAGE(contains(child.out, " 1 passed"), child.out);
  return child.out;
}

const std::string kVerbose = "ONEDNN_VERBOSE=1";

}  // namespace

TEST_CASE("seeded cases with a gate agree with the reference") {
  on_each_plugin([](const Subject& subject) { check_seeded_cases(subject, 25); });
}
TEST_CASE("any types and strides go together") { on_each_plugin(check_every_mix_of_types); }
TEST_CASE("threads may share rows, experts or both") {
  on_each_plugin(check_every_way_to_share_the_work);
}
TEST_CASE("NaN and infinity stay in their own row") { on_each_plugin(check_that_rows_stay_apart); }
TEST_CASE("the workspace never falls, and stops growing") {
  on_each_plugin(check_workspace_is_bounded);
}

TEST_CASE("every panel width and row count is served") {
  on_each_plugin([](const Subject& subject) {
    subject.route(gate_case({200, 16, 96, MOER_F32, MOER_BF16}));
    for (const int64_t experts : {8, 32, 48, 60, 160}) subject.route(gate_case({40, experts, 96}));
    for (const int64_t tokens : {2, 3, 16, 17, 97, 255, 257})
      subject.route(gate_case({tokens, 16, 96}));
  });
}

TEST_CASE("the longest rows are served in smaller blocks") {
  best().route(gate_case({33, 1, MOER_MAX_HIDDEN_SIZE, MOER_F32, MOER_F32}));
}

TEST_CASE("child: f32" * doctest::skip()) { on_each_plugin(check_that_f32_is_not_narrowed); }
TEST_CASE("f32 inputs keep all their bits, though the engine lets its own oneDNN narrow them") {
  run_child("f32", {"ONEDNN_DEFAULT_FPMATH_MODE=BF16"});
}

TEST_CASE("a wrong or too low option is refused by name") {
  CHECK(contains(real({{"max_isa", "sse4"}}).refusal(), "backend_options.max_isa is sse4"));
  CHECK(contains(real({{"max_isa", "avx3"}}).refusal(), "max_isa is avx3, wanted"));
  CHECK(contains(real({{"threads", "2"}}).refusal(), "backend_options.threads is unknown"));
}

TEST_CASE("by name it runs if the CPU has AVX-512, and otherwise says what is missing") {
  if (!has_avx512()) {
    CHECK(contains(real().refusal(), "needs AMX or AVX-512, and this CPU has only"));
    CHECK_THROWS_WITH(real().route(gate_case({1, 1, 1})), real().refusal().c_str());
    return;
  }
  CHECK(real().refusal() == "");
  CHECK(real().refusal(true).empty() == has_amx());
  CHECK(std::string(real().info().isa) == (has_amx() ? "amx" : "avx512"));
  CHECK((real().info().flags & MOER_INFO_BATCH_INVARIANT_GATE) == 0);
}

TEST_CASE("child: auto" * doctest::skip()) {
  const std::string held = real({{"max_isa", "avx512"}}).refusal(true);
  CHECK(contains(held, "no AMX") != contains(held, "max_isa is avx512"));
  if (!has_amx()) CHECK(contains(real().refusal(true), "AMX"));
  CHECK(!is_mapped("libmoednn"));
}
TEST_CASE("without AMX it declines auto, and maps no oneDNN") { run_child("auto"); }

TEST_CASE("child: route" * doctest::skip()) {
  route_through_onednn();
  CHECK(is_mapped("libmoednn"));
  for (const char* name : {"OpenCL", "libcuda", "libsycl", "libze_", "libgomp", "libiomp"}) {
    CHECK_MESSAGE(!is_mapped(name), std::string(name));
  }
  CHECK(thread_count() == 1);
}
TEST_CASE("oneDNN multiplies, with no GPU library, no OpenMP and no thread") {
  const std::string log = run_child("route", {kVerbose, "OMP_NUM_THREADS=4"});
  CHECK_MESSAGE(contains(log, "exec,cpu,matmul,"), log);
}
TEST_CASE("oneDNN takes its AVX-512 kernels") {
  if (!has_avx512()) return skip("cpu_amx on AVX-512", "this CPU lacks it");
  const std::string log = run_child("route", {kVerbose});
  CHECK_MESSAGE(contains(log, "matmul,brg:avx512_core"), log);
}
TEST_CASE("oneDNN takes its AMX kernels") {
  if (!has_amx()) return skip("cpu_amx on AMX", "this CPU lacks it");
  const std::string log = run_child("route", {kVerbose});
  CHECK_MESSAGE(contains(log, "matmul,brg:avx512_core_amx"), log);
}

TEST_CASE("child: held" * doctest::skip()) {
  real({{"max_isa", "avx512"}}).route(gate_case({64, 64, 64}));
}
TEST_CASE("max_isa keeps oneDNN off AMX") {
  if (!has_amx()) return skip("max_isa below AMX", "this CPU has no AMX");
  const std::string log = run_child("held", {kVerbose});
  CHECK_MESSAGE(contains(log, "matmul,brg:avx512_core,"), log);
}

TEST_CASE("child: decoy" * doctest::skip()) {
  REQUIRE(dlopen(MOER_DECOY_ONEDNN, RTLD_NOW | RTLD_GLOBAL) != nullptr);
  route_through_onednn();
}
TEST_CASE("child: plain" * doctest::skip()) {
  REQUIRE(dlopen(MOER_PLAIN_ONEDNN, RTLD_NOW | RTLD_GLOBAL) != nullptr);
  route_through_onednn();
  CHECK(thread_count() == 1);
}
TEST_CASE("it works beside an engine's oneDNN and OpenMP, and never calls them") {
  CHECK(contains(run_child("decoy", {kVerbose}), "exec,cpu,matmul,"));
  run_child("plain", {"OMP_NUM_THREADS=4"});
}

TEST_CASE("an engine that loads oneDNN later is not handed ours") {
  route_through_onednn();
  CHECK(dlopen("libdnnl.so.3", RTLD_NOW | RTLD_NOLOAD) == nullptr);
  CHECK(dlsym(RTLD_DEFAULT, "dnnl_engine_create") == nullptr);
}

TEST_CASE("a forked child uses its parent's gate, and prepares its own") {
  const Case test = gate_case({64, 64, 64});
  const conformance::Target target = best().target(test);
  const conformance::Call used(test, target);
  const conformance::Call unused(test, target);
  target.route(used.args());
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    target.route(unused.args());
    const bool right = unused.judge().level == conformance::Level::kIdentical &&
                       check(gate_case({40, 64, 128}), target).level == unused.judge().level;
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

TEST_CASE("a plugin without its oneDNN is refused with the missing path") {
  const TempDir folder;
  fs::copy_file(MOER_ANY_CPU_PLUGIN, folder.path() / "plugin.so");
  const std::string refusal = Subject(folder.path() / "plugin.so").refusal();
  CHECK_MESSAGE(contains(refusal, "cannot load oneDNN"), refusal);
  CHECK(contains(refusal, "onednn/libmoer_onednn.so"));
}

}  // namespace moe_router::test
