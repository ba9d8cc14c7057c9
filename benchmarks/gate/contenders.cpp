#include "contenders.hpp"

#include <omp.h>

#include <cmath>
#include <oneapi/dnnl/dnnl.hpp>
#include <random>

#include "baseline.hpp"
#include "moe_router/kit/floats.hpp"

namespace moe_router::bench {
namespace {

using std::make_shared;
using std::shared_ptr;

// An engine has just written its hidden states, so those of small batches stay in cache.
constexpr int64_t kPoolRows = 64;

// One matrix in both types. Its values are exact in bf16.
struct Matrix {
  Matrix(int64_t rows, int64_t width, float spread) : columns(width) {
    std::mt19937 random(rows);
    std::normal_distribution<float> normal(0, spread);
    for (int64_t i = 0; i < rows * columns; ++i) {
      bf16.push_back(kit::to_bf16(normal(random)));
      f32.push_back(kit::from_bf16(bf16.back()));
    }
  }
  void* row(moer_dtype dtype, int64_t index) {
    return dtype == MOER_F32 ? static_cast<void*>(&f32[index * columns]) : &bf16[index * columns];
  }

  int64_t columns;
  std::vector<float> f32;
  std::vector<uint16_t> bf16;
};

// The inputs and outputs that all contenders share.
struct Layer {
  explicit Layer(const Job& given)
      : job(given),
        routing(Config(job.config).routing()),
        batches(std::max<int64_t>(1, kPoolRows / job.tokens)),
        hidden(batches * job.tokens, job.hidden_size, 1),
        weight(routing.num_experts, job.hidden_size, 1 / std::sqrt(job.hidden_size * 1.0F)),
        bias(Matrix(1, routing.use_correction_bias != 0 ? routing.num_experts : 0, 0.05F).f32),
        logits(batches * job.tokens * routing.num_experts),
        weights(job.tokens * routing.top_k),
        ids(weights.size()) {}

  [[nodiscard]] int64_t first_row(int64_t call) const { return call % batches * job.tokens; }
  float* logits_of(int64_t call) { return &logits[first_row(call) * routing.num_experts]; }

  // Checks the last row of call 0, and spoils it for the next contender.
  void check_logits(const std::string& name) {
    const int64_t row = job.tokens - 1;
    for (int64_t expert = 0; expert < routing.num_experts; ++expert) {
      double sum = 0;
      for (int64_t i = 0; i < job.hidden_size; ++i) {
        sum += double{hidden.f32[row * job.hidden_size + i]} *
               weight.f32[expert * job.hidden_size + i];
      }
      const float got = std::exchange(logits[row * routing.num_experts + expert], NAN);
      if (!(std::abs(got - sum) < 1e-4)) throw std::runtime_error(name + " gives wrong logits");
    }
  }

  Job job;
  moer_routing routing;
  int64_t batches;
  Matrix hidden, weight;
  std::vector<float> bias, logits, weights;
  std::vector<int32_t> ids;
};

// One of our backends, through the public C call.
class Ours {
 public:
  Ours(shared_ptr<Layer> layer, const std::string& backend)
      : layer_(std::move(layer)),
        router_(Config(layer_->job.config)
                    .set("backend", backend)
                    .set("threads", std::to_string(layer_->job.threads))) {
    const Job& job = layer_->job;
    const moer_routing& routing = layer_->routing;
    for (int i = 0; i < job.weights; ++i) {
      gates_.emplace_back(router_, matrix(layer_->weight.row(job.dtype, 0), job.dtype,
                                          routing.num_experts, job.hidden_size));
    }
    workspace_ = std::make_unique<DeviceBuffer>(
        router_, std::max(router_.workspace(job.tokens, gates_[0].get()).size,
                          router_.workspace(job.tokens).size));
  }

  [[nodiscard]] const char* isa() const { return router_.backend_info().isa; }

  void route(int64_t call, bool through_gate, bool emit_logits) {
    Layer& layer = *layer_;
    const Job& job = layer.job;
    const int experts = layer.routing.num_experts;
    const moer_tensor hidden = matrix(layer.hidden.row(job.dtype, layer.first_row(call)), job.dtype,
                                      job.tokens, job.hidden_size);
    const moer_tensor logits = matrix(layer.logits_of(call), MOER_F32, job.tokens, experts);
    const moer_tensor bias = vector(layer.bias.data(), MOER_F32, experts);
    const moer_tensor ids = matrix(layer.ids.data(), MOER_I32, job.tokens, layer.routing.top_k);
    const moer_tensor weights = matrix(layer.weights.data(), MOER_F32, job.tokens, ids.shape[1]);
    auto args = sized<moer_route_args>();
    if (through_gate) {
      args.hidden_states = &hidden;
      args.gate = gates_[call % job.weights].get();
    } else {
      args.logits = &logits;
    }
    if (emit_logits) args.logits_out = &logits;
    if (!layer.bias.empty()) args.correction_bias = &bias;
    args.ids = &ids;
    args.weights = &weights;
    args.workspace = workspace_->data();
    args.workspace_size = workspace_->size();
    router_.route(args);
  }

 private:
  shared_ptr<Layer> layer_;
  Router router_;
  std::vector<Gate> gates_;
  std::unique_ptr<DeviceBuffer> workspace_;
};

// A oneDNN matmul made for this batch size, with the weight in the layout that it asks for.
class PlainMatmul {
 public:
  PlainMatmul(shared_ptr<Layer> layer, moer_dtype dtype) : layer_(std::move(layer)), dtype_(dtype) {
    using Memory = dnnl::memory;
    using Tag = Memory::format_tag;
    const Job& job = layer_->job;
    const int64_t experts = layer_->routing.num_experts;
    const auto type = dtype == MOER_F32 ? Memory::data_type::f32 : Memory::data_type::bf16;
    const dnnl::matmul::primitive_desc plan(
        engine_, {{job.tokens, job.hidden_size}, type, Tag::ab},
        {{job.hidden_size, experts}, type, Tag::any},
        {{job.tokens, experts}, Memory::data_type::f32, Tag::ab});
    kernel_ = plan.impl_info_str();
    matmul_ = dnnl::matmul(plan);
    Memory given({{job.hidden_size, experts}, type, Tag::ba}, engine_,
                 layer_->weight.row(dtype, 0));
    for (int i = 0; i < job.weights; ++i) {
      Memory& packed = weights_.emplace_back(plan.weights_desc(), engine_);
      dnnl::reorder(given, packed).execute(stream_, given, packed);
    }
    arguments_[DNNL_ARG_SRC] = Memory(plan.src_desc(), engine_, nullptr);
    arguments_[DNNL_ARG_DST] = Memory(plan.dst_desc(), engine_, nullptr);
  }

  [[nodiscard]] const std::string& kernel() const { return kernel_; }

  void multiply(int64_t call) {
    arguments_[DNNL_ARG_SRC].set_data_handle(layer_->hidden.row(dtype_, layer_->first_row(call)));
    arguments_[DNNL_ARG_DST].set_data_handle(layer_->logits_of(call));
    arguments_[DNNL_ARG_WEIGHTS] = weights_[call % layer_->job.weights];
    matmul_.execute(stream_, arguments_);
  }

 private:
  shared_ptr<Layer> layer_;
  moer_dtype dtype_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::matmul matmul_;
  std::string kernel_;
  std::vector<dnnl::memory> weights_;
  std::unordered_map<int, dnnl::memory> arguments_;
};

// Calls body(thread, first, count) for each OpenMP thread's share of `size` things.
template <class Body>
void share_out(int threads, int64_t size, const Body& body) {
  if (threads == 1 || size == 1) return body(0, 0, size);
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t first = size * thread / threads;
    body(thread, first, size * (thread + 1) / threads - first);
  }
}

template <class Call>
Contender counting(Call call) {
  return repeating([call, made = int64_t{0}]() mutable { call(made++); });
}

void add_backend(Contenders& all, const shared_ptr<Layer>& layer, const std::string& name) {
  shared_ptr<Ours> ours;
  try {
    ours = make_shared<Ours>(layer, name);
  } catch (const Error& failure) {
    if (failure.status() == MOER_UNAVAILABLE && name != "cpu_generic") return;
    throw;
  }
  ours->route(0, true, true);
  layer->check_logits(name);
  for (int64_t call = 0; call < layer->batches; ++call) ours->route(call, true, true);
  all.kernels[name] = ours->isa();
  all.by_name[name] = counting([ours](int64_t call) { ours->route(call, true, false); });
  all.by_name["selection"] = counting([ours](int64_t call) { ours->route(call, false, false); });
}

void add_onednn(Contenders& all, const shared_ptr<Layer>& layer, moer_dtype dtype) {
  const std::string name = dtype == MOER_F32 ? "onednn_f32" : "onednn_bf16";
  shared_ptr<PlainMatmul> matmul;
  try {
    matmul = make_shared<PlainMatmul>(layer, dtype);
  } catch (const dnnl::error& failure) {
    if (failure.status == dnnl_unimplemented) return;
    throw;
  }
  matmul->multiply(0);
  layer->check_logits(name);
  all.kernels[name] = matmul->kernel();
  all.by_name[name] = counting([matmul](int64_t call) { matmul->multiply(call); });

  std::vector<Baseline> baselines(layer->job.threads, Baseline(layer->routing, layer->bias));
  all.by_name[name + "_baseline"] = counting([matmul, layer, baselines](int64_t call) mutable {
    matmul->multiply(call);
    const moer_routing& routing = layer->routing;
    share_out(layer->job.threads, layer->job.tokens, [&](int thread, int64_t first, int64_t rows) {
      baselines[thread].route(layer->logits_of(call) + first * routing.num_experts, MOER_F32, rows,
                              &layer->ids[first * routing.top_k],
                              &layer->weights[first * routing.top_k]);
    });
  });
}

Contender read_weight(const Layer& layer) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  const Job& job = layer.job;
  const int64_t lines = std::ssize(layer.weight.f32) * kit::size_of(job.dtype) / sizeof(Line);
  const auto copies = make_shared<std::vector<std::vector<Line>>>(
      job.weights, std::vector<Line>(lines, Line{{std::byte{1}}}));
  return counting([copies, lines, job](int64_t call) {
    share_out(job.threads, lines, [&](int /*thread*/, int64_t first, int64_t count) {
      read_all((*copies)[call % job.weights].data() + first, count * sizeof(Line));
    });
  });
}

}  // namespace

Contenders contenders_for(const Job& job) {
  omp_set_num_threads(job.threads);
  const auto layer = make_shared<Layer>(job);
  Contenders all;
  add_onednn(all, layer, MOER_F32);
  if (job.dtype == MOER_BF16) add_onednn(all, layer, MOER_BF16);
  add_backend(all, layer, "cpu_amx");
  add_backend(all, layer, "cpu_generic");
  if (job.tokens == 1) all.by_name["read_weight"] = read_weight(*layer);
  return all;
}

}  // namespace moe_router::bench
