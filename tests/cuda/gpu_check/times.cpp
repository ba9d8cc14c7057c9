#include <cstdio>

#include "cuda/blas.hpp"
#include "empty_kernel.hpp"
#include "parts.hpp"

namespace moe_router::test {
namespace {

using Work = std::function<void()>;

// A projection at decode, whose weight is larger than an H100's L2 cache. Between two of these a
// call finds cold caches and a busy GPU, as it does in a model.
class Projection {
 public:
  Projection(const Stream& stream, int64_t inputs, int64_t outputs)
      : stream_(stream.handle()), blas_(cuda::Blas::open()) {
    if (!blas_) throw std::runtime_error("cuBLASLt cannot be loaded");
    constexpr int64_t kRows = 16;
    operands_ = {{{zeros(2 * outputs * inputs), inputs, MOER_BF16}, outputs, inputs},
                 {{zeros(2 * kRows * inputs), inputs, MOER_BF16}, kRows, inputs},
                 {zeros(4 * kRows * outputs), outputs, MOER_F32},
                 zeros(cuda::Blas::scratch_size(outputs, kRows))};
    algorithm_ = blas_->find_algorithm(operands_).value();
    (*this)();
  }

  void operator()() const { blas_->multiply(algorithm_, operands_, stream_); }

 private:
  void* zeros(uint64_t size) {
    void* memory = nullptr;
    require(cudaMalloc(&memory, size));
    memory_.emplace_back(memory, cudaFree);
    require(cudaMemsetAsync(memory, 0, size, stream_));
    return memory;
  }

  cudaStream_t stream_;
  std::unique_ptr<cuda::Blas> blas_;
  std::vector<std::shared_ptr<void>> memory_;
  cuda::Blas::Operands operands_{};
  cublasLtMatmulAlgo_t algorithm_{};
};

// Prints a line of times for each case, and keeps the targets that were missed.
class Table {
 public:
  Table(const Subject& cuda, const Stream& stream, bool brief)
      : cuda_(cuda),
        stream_(stream),
        brief_(brief),
        projection_(stream, brief ? 64 : 7168, brief ? 64 : 4096) {
    const cudaLaunchConfig_t config{dim3(1), dim3(32), 0, stream.handle(), nullptr, 0};
    const Work nothing = [&] { require(cudaLaunchKernelExC(&config, empty_kernel(), nullptr)); };
    nothing();
    std::printf("microseconds per call in a replayed graph, from bf16\n");
    std::printf("%-44s %8s %8s %8s  %s\n", "", "alone", "serial", "between", "target, alone");
    print("an empty launch", nothing, nothing);
    std::printf("\n");
  }

  // make() gives the case. `target` is in microseconds on an H100 or H200, or 0.
  template <class Make>
  void add(const std::string& what, int64_t tokens, double target, Make make) {
    if (brief_ && tokens > 16) return;
    const auto test = make(tokens);
    const Subject serial{cuda_.plugin, {{"serial_launch", "true"}}, cuda_.stream};
    const conformance::Target router = cuda_.target(test);
    const conformance::Target serial_router = serial.target(test);
    const conformance::CallOf call(test, router);
    const Work run = [&] { call.run(); };
    run();
    // The reference would take minutes over a large gate, which `check` covers.
    if (tokens <= 16 || (test.uses() & MOER_USE_HIDDEN_STATES) == 0) {
      require_identical(call.judge(), test);
    }
    const conformance::CallOf serial_call(test, serial_router);
    const std::string name = what + ", T = " + std::to_string(tokens);
    const double alone = print(name, run, [&] { serial_call.run(); });
    if (target > 0) std::printf("  %.1f, %s", target, alone < target ? "met" : "missed");
    std::printf("\n");
    if (target == 0 || alone < target) return;
    char times[64];
    std::snprintf(times, sizeof(times), " took %.2f us, target %.1f", alone, target);
    missed.push_back(name + times);
  }

  std::vector<std::string> missed;

 private:
  // Starts a line, and returns the time alone.
  double print(const std::string& name, const Work& call, const Work& serial_call) const {
    const int calls = brief_ ? 1 : 200;
    const Work project = [&] { projection_(); };
    const Work both = [&] {
      projection_();
      call();
    };
    const std::vector<conformance::Timing> times = conformance::time_in_turns(
        {stream_.replaying(call, calls), stream_.replaying(serial_call, calls),
         stream_.replaying(both, calls), stream_.replaying(project, calls)},
        {.turns = brief_ ? 1 : 21, .turn_microseconds = brief_ ? 0.0 : 5000.0});
    const auto each = [&](int contender) { return times[contender].microseconds / calls; };
    std::printf("%-44s %8.2f %8.2f %8.2f", name.c_str(), each(0), each(1), each(2) - each(3));
    return each(0);
  }

  const Subject& cuda_;
  const Stream& stream_;
  bool brief_;
  Projection projection_;
};

// The targets are SGLang's published times.
void add_selection(Table& table) {
  const auto add = [&](const char* what, const moer_routing& routing, int64_t tokens,
                       double target = 0) {
    table.add(what, tokens, target,
              [&](int64_t rows) { return plain_case(0, routing, rows, MOER_BF16); });
  };
  add("MiniMax-M2", kMiniMaxM2, 1, 2.4);
  add("DeepSeek-V3", kDeepSeekV3, 1, 2.4);
  add("Qwen3-30B-A3B", kQwen3, 4096, 6.3);
  add("MiniMax-M2", kMiniMaxM2, 8192, 13.9);
  add("DeepSeek-V3", kDeepSeekV3, 8192, 13.9);
  add("6 of 256, sqrtsoftplus", settings(256, 6, MOER_SCORING_SQRTSOFTPLUS), 1);
  add("16 of 896", settings(896, 16, MOER_SCORING_SIGMOID), 1);
  add("22 of 512", settings(512, 22, MOER_SCORING_SIGMOID), 1);
  for (const int64_t tokens : {1, 4096}) {
    add("8 of 2048, the general kernel", settings(2048, 8, MOER_SCORING_SIGMOID), tokens);
    table.add("DeepSeek-V3 with a padding mask", tokens, 0, [](int64_t rows) {
      Case test = plain_case(0, kDeepSeekV3, rows, MOER_BF16);
      conformance::Tensor& mask = test.in["padding_mask"];
      mask = conformance::Tensor::vector(MOER_BOOL, rows);
      for (int64_t row = 0; row < rows; ++row) mask.set_bits(row, 0, 4 * row >= 3 * rows ? 1 : 0);
      return test;
    });
  }
}

void add_gate(Table& table, int64_t hidden_size) {
  const auto gate = [=](int64_t tokens, bool exact) {
    Case test = conformance::typical_case(0, kDeepSeekV3, {tokens, MOER_BF16, hidden_size});
    conformance::add_output(test, "logits_out");
    test.exact_gate = exact;
    return test;
  };
  for (const auto& [tokens, target] : {std::pair{1, 4.0}, {16, 6.0}, {64, 0.0}, {4096, 0.0}}) {
    table.add("DeepSeek-V3, exact gate and selection", tokens, target,
              [&](int64_t rows) { return in_place(gate(rows, true)); });
    table.add("DeepSeek-V3, exact gate alone", tokens, 0,
              [&](int64_t rows) { return conformance::logits_case(in_place(gate(rows, true))); });
    if (tokens <= 16) continue;
    table.add("DeepSeek-V3, cuBLASLt and selection", tokens, 0,
              [&](int64_t rows) { return gate(rows, false); });
  }
}

void add_dispatch(Table& table, int64_t hidden_size) {
  const auto plan = [](int64_t tokens, int64_t block_size) {
    return even_plan_case(0, tokens, 8, 256, block_size);
  };
  for (const int64_t tokens : {1, 16, 128, 4096}) {
    table.add("plan, 8 of 256, blocks of 16", tokens, tokens == 16 ? 3.0 : 0.0,
              [&](int64_t rows) { return plan(rows, 16); });
  }
  const std::string width = ", 8 rows of " + std::to_string(hidden_size);
  for (const int64_t tokens : {1, 4096}) {
    table.add("permute" + width, tokens, 0,
              [&](int64_t rows) { return permute_case(plan(rows, 1), hidden_size); });
    table.add("combine" + width, tokens, 0,
              [&](int64_t rows) { return combine_case(plan(rows, 1), hidden_size); });
  }
}

}  // namespace

std::vector<std::string> run_benchmarks(const Subject& cuda, const Stream& stream, bool brief) {
  Table table(cuda, stream, brief);
  add_selection(table);
  add_gate(table, brief ? 64 : 7168);
  add_dispatch(table, brief ? 64 : 2048);
  return table.missed;
}

}  // namespace moe_router::test
