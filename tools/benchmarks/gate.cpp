// Times the CPU gates beside each other and oneDNN, and prints a Markdown table.
#include <fmt/format.h>
#include <omp.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <oneapi/dnnl/dnnl.hpp>
#include <thread>

#include "cases/typical.hpp"
#include "driver/timing.hpp"
#include "reference/route.hpp"
#include "suite/host_target.hpp"

namespace moe_router::bench {
namespace {

using conformance::GateForm;
using conformance::Tensor;
using Memory = dnnl::memory;

// Longer than OpenMP's threads spin for, which would take a core from the next contender.
constexpr std::chrono::milliseconds kRest{25};

struct Job {
  int experts;
  int hidden_size;
  moer_dtype dtype;  // of the weight and the hidden states
  int tokens;
  int threads;
  int weights;  // calls take this many copies of the weight in turn
};

// The inputs that all contenders share.
struct Layer {
  explicit Layer(const Job& given)
      : job(given),
        test(conformance::typical_case(
            1, conformance::plain_routing(job.experts, 1, MOER_SCORING_SOFTMAX),
            {job.tokens, job.dtype, job.hidden_size})) {
    conformance::add_output(test, "logits_out");
  }

  // Memory as an engine has it: aligned, and dense.
  [[nodiscard]] Memory copy_of(const Tensor& tensor) const {
    const auto type = job.dtype == MOER_F32 ? Memory::data_type::f32 : Memory::data_type::bf16;
    Memory memory({{tensor.rows, tensor.columns}, type, Memory::format_tag::ab}, engine);
    std::ranges::copy(tensor.bytes, static_cast<unsigned char*>(memory.get_data_handle()));
    return memory;
  }

  void check_last_row(const void* logits, const std::string& name) const {
    const float* got = static_cast<const float*>(logits) + int64_t{job.tokens - 1} * job.experts;
    for (const conformance::GateLogit& want : conformance::gate_row(test.in, job.tokens - 1)) {
      if (!(std::abs(*got++ - want.value) < 1e-4)) throw std::runtime_error(name + " is wrong");
    }
  }

  Job job;
  conformance::Case test;
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
};

// One of our backends, through moer_logits.
class Ours {
 public:
  Ours(const Layer& layer, const std::string& backend, GateForm form)
      : router_(Config(layer.test.routing)
                    .set("backend", backend)
                    .set("threads", std::to_string(layer.job.threads))),
        target_(conformance::host_target(router_)),
        call_(case_for(layer, form), target_) {
    const Tensor& weight = layer.test.in["gate_weight"];
    for (int i = 0; i < layer.job.weights; ++i) {
      const Memory copy = layer.copy_of(weight);
      if (form == GateForm::kInPlace) {
        copies_.push_back(copy);
        views_.push_back(weight.view(copy.get_data_handle()));
      } else {
        gates_.emplace_back(router_, weight.view(copy.get_data_handle()));
      }
    }
  }

  const void* multiply(int weight) {
    moer_logits_args args = call_.args();
    if (gates_.empty()) {
      args.gate_weight = &views_[weight];
    } else {
      args.gate = gates_[weight].get();
    }
    target_.run(args);
    return args.logits_out->data;
  }

 private:
  static conformance::LogitsCase case_for(const Layer& layer, GateForm form) {
    conformance::LogitsCase test = conformance::logits_case(layer.test);
    test.gate_form = form;
    return test;
  }

  Router router_;
  conformance::Target target_;
  conformance::CallOf<moer_logits_args> call_;
  std::vector<Gate> gates_;
  std::vector<Memory> copies_;
  std::vector<moer_tensor> views_;
};

// A oneDNN matmul made for this batch size, with the weight in the layout that it asks for.
class PlainMatmul {
 public:
  explicit PlainMatmul(const Layer& layer) : stream_(layer.engine) {
    const Job& job = layer.job;
    const Memory hidden = layer.copy_of(layer.test.in["hidden_states"]);
    const Memory weight = layer.copy_of(layer.test.in["gate_weight"]);
    const auto type = weight.get_desc().get_data_type();
    const dnnl::matmul::primitive_desc plan(
        layer.engine, hidden.get_desc(),
        {{job.hidden_size, job.experts}, type, Memory::format_tag::any},
        {{job.tokens, job.experts}, Memory::data_type::f32, Memory::format_tag::ab});
    matmul_ = dnnl::matmul(plan);
    Memory given(weight.get_desc().permute_axes({1, 0}), layer.engine, weight.get_data_handle());
    for (int i = 0; i < job.weights; ++i) {
      Memory& packed = weights_.emplace_back(plan.weights_desc(), layer.engine);
      dnnl::reorder(given, packed).execute(stream_, given, packed);
    }
    arguments_[DNNL_ARG_SRC] = hidden;
    arguments_[DNNL_ARG_DST] = Memory(plan.dst_desc(), layer.engine);
  }

  const void* multiply(int weight) {
    arguments_[DNNL_ARG_WEIGHTS] = weights_[weight];
    matmul_.execute(stream_, arguments_);
    return arguments_[DNNL_ARG_DST].get_data_handle();
  }

 private:
  dnnl::stream stream_;
  dnnl::matmul matmul_;
  std::vector<Memory> weights_;
  std::unordered_map<int, Memory> arguments_;
};

// Those that this CPU can't run are left out. The others are checked against float64 first.
void print_row(const Job& job) {
  omp_set_num_threads(job.threads);
  const Layer layer(job);
  std::vector<std::string> names;
  std::vector<conformance::Contender> contenders;
  const auto add = [&](const std::string& name, const auto& product) {
    layer.check_last_row(product->multiply(0), name);
    names.push_back(name);
    contenders.push_back(conformance::repeating([product, next = 0, count = job.weights]() mutable {
      product->multiply(next = (next + 1) % count);
    }));
  };
  for (const std::string backend : {"cpu_generic", "cpu_amx"}) {
    try {
      add(backend, std::make_shared<Ours>(layer, backend, GateForm::kPrepared));
      add(backend + " in place", std::make_shared<Ours>(layer, backend, GateForm::kInPlace));
    } catch (const Error& failure) {
      if (failure.status() != MOER_UNAVAILABLE || backend == "cpu_generic") throw;
    }
  }
  try {
    add("oneDNN", std::make_shared<PlainMatmul>(layer));
  } catch (const dnnl::error& failure) {
    if (failure.status != dnnl_unimplemented) throw;
  }
  if (job.threads > 1) {
    contenders.push_back(conformance::repeating([] { std::this_thread::sleep_for(kRest); }));
  }
  const auto times = conformance::time_in_turns(contenders, {.turn_microseconds = 8000});
  fmt::print("| {} × {} | {} | {} | {:.0f} |", job.experts, job.hidden_size,
             kit::dtype_row(job.dtype).name, job.tokens, times[0].microseconds);
  for (const char* name : {"cpu_generic in place", "cpu_amx", "cpu_amx in place", "oneDNN"}) {
    const size_t at = std::ranges::find(names, name) - names.begin();
    if (at < names.size()) fmt::print(" {:.2f}", times[at].microseconds / times[0].microseconds);
    fmt::print(" |");
  }
  fmt::print("\n");
  std::fflush(stdout);
}

int run(int count, char** arguments) {
  std::vector<int> shapes{256, 7168, 128, 2048};
  std::vector<std::string> types{"bf16", "f32"};
  std::vector<int> batches{1, 16, 256};
  int threads = 1;
  int weights = 60;
  CLI::App app("Times the CPU gates beside each other and oneDNN");
  app.add_option("--shape", shapes, "E H")->type_size(2)->check(CLI::PositiveNumber);
  app.add_option("--dtype", types)->check(CLI::IsMember({"bf16", "f32"}));
  app.add_option("--tokens", batches)->check(CLI::PositiveNumber);
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  app.add_option("--weights", weights, "Copies of the weight that calls take in turn; 1 stays warm")
      ->check(CLI::PositiveNumber);
  CLI11_PARSE(app, count, arguments);

  fmt::print(
      "The gate with --threads {} --weights {}. The last four are times over the first.\n\n"
      "| E × H | type | T | cpu_generic, µs | in place | cpu_amx | in place | oneDNN |\n"
      "|---|---|--:|--:|--:|--:|--:|--:|\n",
      threads, weights);
  for (size_t i = 0; i + 1 < shapes.size(); i += 2) {
    for (const std::string& type : types) {
      for (const int tokens : batches) {
        print_row({shapes[i], shapes[i + 1], type == "f32" ? MOER_F32 : MOER_BF16, tokens, threads,
                   weights});
      }
    }
  }
  return 0;
}

}  // namespace
}  // namespace moe_router::bench

int main(int count, char** arguments) try {
  return moe_router::bench::run(count, arguments);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "bench_gate: %s\n", failure.what());
  return 1;
}
