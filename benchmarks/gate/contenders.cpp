#include "contenders.hpp"

#include <omp.h>

#include <cmath>
#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>

#include "baseline.hpp"
#include "cases/typical.hpp"
#include "driver/rotation.hpp"
#include "moe_router/kit/floats.hpp"
#include "reference/route.hpp"
#include "suite/host_target.hpp"

namespace moe_router::bench {
namespace {

using conformance::Case;
using conformance::Tensor;
using std::make_shared;
using std::shared_ptr;

// An engine has just written its hidden states, so those of small batches stay in cache.
constexpr int64_t kPoolRows = 64;

Tensor as_f32(const Tensor& narrow) {
  Tensor wide = Tensor::matrix(MOER_F32, narrow.rows, narrow.columns);
  wide.edge = narrow.edge;
  std::memcpy(wide.bytes.data(), narrow.numbers().data(), wide.bytes.size());
  return wide;
}

// The inputs that all contenders share, and the peers' outputs.
struct Layer {
  explicit Layer(const Job& given)
      : job(given),
        routing(Config(job.config).routing()),
        batches(std::max<int64_t>(1, kPoolRows / job.tokens)),
        bf16(conformance::typical_case(1, routing,
                                       {batches * job.tokens, MOER_BF16, job.hidden_size})),
        f32(bf16),
        bias(bf16.in["correction_bias"].numbers()),
        logits(batches * job.tokens * routing.num_experts),
        weights(job.tokens * routing.top_k),
        ids(weights.size()) {
    f32.in["hidden_states"] = as_f32(bf16.in["hidden_states"]);
    f32.in["gate_weight"] = as_f32(bf16.in["gate_weight"]);
  }

  Case& in_type(moer_dtype dtype) { return dtype == MOER_F32 ? f32 : bf16; }
  [[nodiscard]] int64_t first_row(int64_t call) const { return call % batches * job.tokens; }
  void* weight(moer_dtype dtype) { return in_type(dtype).in["gate_weight"].bytes.data(); }
  void* hidden_of(moer_dtype dtype, int64_t call) {
    const int64_t offset = first_row(call) * job.hidden_size * kit::size_of(dtype);
    return &in_type(dtype).in["hidden_states"].bytes[offset];
  }
  float* logits_of(int64_t call) { return &logits[first_row(call) * routing.num_experts]; }

  // Checks the last row of call 0, and spoils it for the next contender.
  void check_logits(const std::string& name) {
    const int64_t row = job.tokens - 1;
    float* got = &logits[row * routing.num_experts];
    for (const conformance::GateLogit& want : conformance::gate_row(bf16.in, row)) {
      const float logit = std::exchange(*got++, NAN);
      if (!(std::abs(logit - want.value) < 1e-4))
        throw std::runtime_error(name + " gives wrong logits");
    }
  }

  Job job;
  moer_routing routing;
  int64_t batches;
  Case bf16, f32;  // the same values
  std::vector<float> bias, logits, weights;
  std::vector<int32_t> ids;
};

// One of our backends, through the public C call.
class Ours {
 public:
  // It leaves the logits of every batch in the layer.
  Ours(Layer& layer, const std::string& backend)
      : router_(Config(layer.job.config)
                    .set("backend", backend)
                    .set("threads", std::to_string(layer.job.threads))),
        target_(conformance::host_target(router_)),
        from_hidden_(layer.in_type(layer.job.dtype), target_),
        from_logits_(with_logits(layer), target_),
        hidden_rows_(from_hidden_.args(), layer.job.tokens),
        logit_rows_(from_logits_.args(), layer.job.tokens) {
    const Job& job = layer.job;
    for (int i = 0; i < job.weights; ++i) {
      gates_.emplace_back(router_, matrix(layer.weight(job.dtype), job.dtype,
                                          layer.routing.num_experts, job.hidden_size));
    }
  }

  [[nodiscard]] const char* isa() const { return router_.backend_info().isa; }

  void through_gate(int64_t call) {
    moer_route_args args = hidden_rows_.next();
    args.gate = gates_[call % gates_.size()].get();
    router_.route(args);
  }
  void select() { router_.route(logit_rows_.next()); }

 private:
  [[nodiscard]] Case with_logits(Layer& layer) const {
    Case pool = from_hidden_.test();
    conformance::add_output(pool, "logits_out");
    const conformance::Call call(pool, target_);
    call.run();
    Case selection{.routing = pool.routing, .out = from_hidden_.test().out};
    selection.in["logits"] = call.outputs()["logits_out"];
    selection.in["correction_bias"] = pool.in["correction_bias"];
    layer.logits = selection.in["logits"].numbers();
    return selection;
  }

  Router router_;
  conformance::Target target_;
  conformance::Call from_hidden_, from_logits_;
  conformance::Rotation hidden_rows_, logit_rows_;
  std::vector<Gate> gates_;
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
    Memory given({{job.hidden_size, experts}, type, Tag::ba}, engine_, layer_->weight(dtype));
    for (int i = 0; i < job.weights; ++i) {
      Memory& packed = weights_.emplace_back(plan.weights_desc(), engine_);
      dnnl::reorder(given, packed).execute(stream_, given, packed);
    }
    arguments_[DNNL_ARG_SRC] = Memory(plan.src_desc(), engine_, nullptr);
    arguments_[DNNL_ARG_DST] = Memory(plan.dst_desc(), engine_, nullptr);
  }

  [[nodiscard]] const std::string& kernel() const { return kernel_; }

  void multiply(int64_t call) {
    arguments_[DNNL_ARG_SRC].set_data_handle(layer_->hidden_of(dtype_, call));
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
    ours = make_shared<Ours>(*layer, name);
  } catch (const Error& failure) {
    if (failure.status() == MOER_UNAVAILABLE && name != "cpu_generic") return;
    throw;
  }
  layer->check_logits(name);
  all.kernels[name] = ours->isa();
  all.by_name[name] = counting([ours](int64_t call) { ours->through_gate(call); });
  all.by_name["selection"] = repeating([ours] { ours->select(); });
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
  const int64_t lines =
      layer.routing.num_experts * job.hidden_size * kit::size_of(job.dtype) / sizeof(Line);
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
