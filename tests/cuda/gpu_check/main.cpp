// The program behind scripts/gpu-check: gpu_check PLUGIN check|time [--brief]
// --brief does less of the same, for runs under a sanitizer or on the simulated device.
#include <cstdio>
#include <string_view>

#include "empty_kernel.hpp"
#include "gpu/checks.hpp"
#include "outcome.hpp"
#include "stream.hpp"

namespace moe_router::test {
namespace {

const moer_routing kDeepSeekV3 = settings(256, 8, MOER_SCORING_SIGMOID, 8);
const moer_routing kMiniMaxM2 = settings(256, 8, MOER_SCORING_SIGMOID);
const moer_routing kQwen3 = settings(128, 8, MOER_SCORING_SOFTMAX);

void check_one_launch(const Subject& cuda, const Stream& stream) {
  for (int seed = 0; seed < 20; ++seed) {
    const Case test = conformance::make_case(
        seed, {.uses = kEveryUseButTheGate, .max_logits = 2000, .tokens = 1 + seed % 5});
    const conformance::Target target = cuda.target(test);
    const conformance::Call call(test, target);
    const Graph graph = stream.capture([&] { target.route(call.args()); });
    if (graph.nodes != 1) throw std::runtime_error(std::to_string(graph.nodes) + " graph nodes");
    graph.replay();
    require_identical(call.judge(), test);
  }
}

// A launch that starts early must not write before the one before it has ended.
void check_order(const Subject& cuda, const Stream& stream, int64_t tokens) {
  const Case first = plain_case(1, kMiniMaxM2, tokens, MOER_F32);
  const Case last = plain_case(2, kMiniMaxM2, tokens, MOER_BF16);
  const conformance::Target target = cuda.target(last);
  const conformance::Call earlier(first, target);
  const conformance::Call later(last, target);
  moer_route_args same_outputs = earlier.args();
  same_outputs.ids = later.args().ids;
  same_outputs.weights = later.args().weights;
  const auto both = [&] {
    target.route(same_outputs);
    target.route(later.args());
  };
  both();
  require_identical(later.judge(), last);
  const Graph graph = stream.capture(both);
  graph.replay();
  require_identical(later.judge(), last);
}

// Returns the number of failures.
int run_checks(const Subject& cuda, const Stream& stream, bool brief) {
  const Recorder record = [&](const auto& submit) { return stream.capture(submit).replay; };
  const int64_t hidden_size = brief ? 64 : 7168;
  const std::pair<const char*, std::function<void()>> checks[] = {
      {"random cases", [&] { check_random(cuda, brief ? 60 : 2000, brief ? 4000 : 300000); }},
      {"every kernel", [&] { check_each_kernel(cuda, 32); }},
      {"the default stream", [&] { check_random(Subject{cuda.plugin}, 20, 4000); }},
      {"one launch from logits", [&] { check_one_launch(cuda, stream); }},
      {"launches keep their order", [&] { check_order(cuda, stream, brief ? 8 : 2048); }},
      {"the gate's types", [&] { check_gate_types(cuda); }},
      {"a gate over several parts",
       [&] {
         const moer_routing routing = settings(8, 2, MOER_SCORING_SOFTMAX);
         cuda.check(gate_case(1, routing, {16390, 9, MOER_F32, MOER_F16}));
         if (!brief) cuda.check(gate_case(2, routing, {4100, 7168, MOER_BF16, MOER_BF16}));
       }},
      {"graph replay with new inputs, weights and token counts",
       [&] {
         check_replay(cuda, kDeepSeekV3, {37, hidden_size, MOER_BF16, MOER_BF16}, record);
         check_replay(cuda, kMiniMaxM2, {3, hidden_size, MOER_BF16, MOER_F32}, record);
         check_replay(cuda, kQwen3, {5, hidden_size + 1, MOER_F32, MOER_F16}, record);
       }},
      {"threads share a router", [&] { check_threads(cuda); }},
  };
  int failures = 0;
  for (const auto& [name, check] : checks) {
    try {
      check();
      std::printf("ok      %s\n", name);
    } catch (const std::exception& failure) {
      std::printf("FAILED  %s: %s\n", name, failure.what());
      ++failures;
    }
    std::fflush(stdout);
  }
  std::printf("%d passed, %d failed\n", static_cast<int>(std::size(checks)) - failures, failures);
  return failures;
}

struct Benchmark {
  const char* model;
  moer_routing routing;
  int64_t tokens;
  double target;  // SGLang's published microseconds on an H100 or H200
};

// Returns the targets that were missed.
std::vector<std::string> run_benchmarks(const Subject& cuda, const Stream& stream, bool brief) {
  const auto time = [&](const std::function<void()>& call) {
    return stream.time(call, brief ? 2 : 200, brief ? 1 : 21);
  };
  const auto time_route = [&](const Subject& subject, const Case& test) {
    const conformance::Target target = subject.target(test);
    const conformance::Call call(test, target);
    const double microseconds = time([&] { target.route(call.args()); });
    require_identical(call.judge(), test);
    return microseconds;
  };
  const cudaLaunchConfig_t config{dim3(1), dim3(32), 0, stream.handle(), nullptr, 0};
  const auto launch_nothing = [&] {
    require(cudaLaunchKernelExC(&config, empty_kernel(), nullptr));
  };
  launch_nothing();
  std::printf("microseconds per call in a replayed graph, bf16 logits\n");
  std::printf("empty launch: %.2f\n", time(launch_nothing));
  std::printf("%-14s %11s %9s %14s  %s\n", "model", "T x E", "ours", "serial_launch",
              "target on H100/H200");

  std::vector<std::string> missed;
  const Subject serial{cuda.plugin, {{"serial_launch", "true"}}, cuda.stream};
  for (const Benchmark& row :
       {Benchmark{"MiniMax-M2", kMiniMaxM2, 1, 2.4}, Benchmark{"DeepSeek-V3", kDeepSeekV3, 1, 2.4},
        Benchmark{"Qwen3-30B-A3B", kQwen3, 4096, 6.3},
        Benchmark{"MiniMax-M2", kMiniMaxM2, 8192, 13.9},
        Benchmark{"DeepSeek-V3", kDeepSeekV3, 8192, 13.9}}) {
    if (brief && row.tokens > 1) continue;
    const Case test = plain_case(0, row.routing, row.tokens, MOER_BF16);
    const double ours = time_route(cuda, test);
    std::printf("%-14s %5d x %3d %9.2f %14.2f  %.1f, %s\n", row.model, static_cast<int>(row.tokens),
                row.routing.num_experts, ours, time_route(serial, test), row.target,
                ours < row.target ? "met" : "missed");
    if (ours < row.target) continue;
    char text[100];
    std::snprintf(text, sizeof(text), "%s %d x %d took %.2f us, target %.1f", row.model,
                  static_cast<int>(row.tokens), row.routing.num_experts, ours, row.target);
    missed.emplace_back(text);
  }
  return missed;
}

int run(const std::string& path, std::string_view mode, bool brief) {
  const moer_plugin& plugin = open_plugin(path);
  if (const std::string refusal = Subject{plugin}.refusal(); !refusal.empty()) {
    throw std::runtime_error("the cuda plugin cannot run here: " + refusal);
  }
  cudaDeviceProp device{};
  require(cudaGetDeviceProperties(&device, 0));
  std::printf("on %s, sm_%d%d\n", device.name, device.major, device.minor);
  const Stream stream;
  const Subject cuda{plugin, {}, stream.get()};
  if (mode == "check") return run_checks(cuda, stream, brief) == 0 ? 0 : 1;
  const Outcome outcome = outcome_of(device.name, run_benchmarks(cuda, stream, brief));
  std::printf("%s\n", outcome.line.c_str());
  return outcome.exit_code;
}

}  // namespace
}  // namespace moe_router::test

int main(int count, char** words) {
  const std::vector<std::string_view> given(words, words + count);
  const bool brief = count == 4 && given[3] == "--brief";
  if ((count != 3 && !brief) || (given[2] != "check" && given[2] != "time")) {
    std::fprintf(stderr, "usage: gpu_check PLUGIN check|time [--brief]\n");
    return 2;
  }
  try {
    return moe_router::test::run(words[1], given[2], brief);
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "error: %s\n", failure.what());
    return 1;
  }
}
