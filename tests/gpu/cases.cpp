#include "gpu/cases.hpp"

#include <dlfcn.h>

#include <future>

#include "cases/random.hpp"

namespace moe_router::test {
namespace {

using conformance::Random;
using conformance::Tensor;

constexpr std::array kFloats{MOER_F32, MOER_BF16, MOER_F16};

Tensor normal(Random& random, Tensor tensor, float scale) {
  tensor.edge = conformance::Edge::kAligned;
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t column = 0; column < tensor.columns; ++column) {
      tensor.set_number(row, column, scale * random.normal());
    }
  }
  return tensor;
}

}  // namespace

void Subject::check(const Case& test) const {
  require_identical(conformance::check(test, target(test)), test);
}

void Subject::check_random(int count, int64_t max_logits) const {
  for (int seed = 0; seed < count; ++seed) {
    check(conformance::make_case(seed, {.uses = kit::kAllUses, .max_logits = max_logits}));
  }
}

void Subject::check_each_kernel(int width) const {
  uint64_t seed = 0;
  for (const moer_routing& routing : settings_for_each_kernel(width)) {
    for (const moer_dtype dtype : kFloats) check(plain_case(++seed, routing, 5, dtype));
    for (int i = 0; i < 6; ++i) {
      const moer_uses uses = i % 2 == 0 ? 0 : kEveryUseButTheGate;
      check(conformance::make_case(++seed, {.uses = uses, .routing = routing, .tokens = 6}));
    }
  }
}

void Subject::check_gate_types() const {
  uint64_t seed = 0;
  for (const moer_dtype hidden : kFloats) {
    for (const moer_dtype weight : kFloats) {
      check(gate_case(++seed, settings(64, 4, MOER_SCORING_SIGMOID), {19, 512, hidden, weight}));
      check(gate_case(++seed, settings(61, 4, MOER_SCORING_SOFTMAX), {3, 131, hidden, weight}));
    }
  }
}

void Subject::check_replay(const moer_routing& routing, const GateShape& shape,
                           const Recorder& record) const {
  Case test = gate_case(0, routing, shape);
  const conformance::Target router = target(test);
  conformance::Call call(test, router);
  const std::function<void()> replay = record([&] { router.route(call.args()); });
  if (call.outputs().ids.bytes != test.out.ids.bytes) {
    throw std::runtime_error("route ran its work while a graph was recording it");
  }
  for (const int64_t valid : {shape.tokens, shape.tokens / 2, int64_t{0}, int64_t{1}}) {
    test = gate_case(test.seed + 1, routing, shape);
    test.in.num_valid_tokens.set_integer(0, 0, valid);
    call.reload(test);
    replay();
    require_identical(call.judge(), test);
  }
}

void Subject::check_threads() const {
  const moer_routing routing = settings(64, 4, MOER_SCORING_SIGMOID);
  const Case first = gate_case(0, routing, {1, 64, MOER_BF16, MOER_BF16});
  const conformance::Target router = target(first);
  const conformance::Call owner(first, router);
  const auto work = [&](uint64_t seed) {
    Case test = gate_case(seed, routing, {9, 64, seed % 2 == 0 ? MOER_BF16 : MOER_F32, MOER_BF16});
    test.in.gate_weight = first.in.gate_weight;
    test.in.gate_bias = first.in.gate_bias;
    const conformance::Call call(test, router);
    moer_route_args args = call.args();
    args.gate = owner.args().gate;
    for (int i = 0; i < 20; ++i) router.route(args);
    require_identical(call.judge(), test);
  };
  std::vector<std::future<void>> threads;
  for (uint64_t seed = 1; seed <= 4; ++seed) {
    threads.push_back(std::async(std::launch::async, work, seed));
  }
  for (std::future<void>& thread : threads) thread.get();
}

uint64_t Subject::workspace_size(const Case& test, int64_t max_tokens) const {
  const conformance::Target router = target(test);
  const conformance::Call call(test, router);
  moer_workspace_args query{sizeof(query), max_tokens, call.args().gate, nullptr, 0, 1, nullptr};
  router.workspace(query);
  return query.size;
}

std::string Subject::refusal() const {
  try {
    static_cast<void>(target(plain_case(0, settings(8, 2, MOER_SCORING_SOFTMAX), 1, MOER_F32)));
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

const moer_plugin& open_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, MOER_PLUGIN_SYMBOL) : nullptr;
  if (entry == nullptr) throw std::runtime_error(dlerror());
  return *reinterpret_cast<moer_get_plugin_fn>(entry)();
}

void require_identical(const conformance::Verdict& verdict, const Case& test) {
  if (verdict.level == conformance::Level::kIdentical) return;
  throw std::runtime_error(verdict.difference + "\n" + test.describe());
}

moer_routing settings(int experts, int top_k, moer_scoring_func scoring_func, int groups) {
  auto routing = kit::sized<moer_routing>();
  routing.num_experts = routing.num_physical_experts = experts;
  routing.top_k = top_k;
  routing.scoring_func = scoring_func;
  routing.renormalize = 1;
  routing.renormalize_epsilon = 1e-20F;
  routing.use_correction_bias = scoring_func == MOER_SCORING_SOFTMAX ? 0 : 1;
  routing.num_expert_group = groups;
  routing.topk_group = (groups + 1) / 2;
  routing.group_score = MOER_GROUP_SCORE_TOP2_SUM;
  routing.routed_scaling_factor = routing.shared_expert_weight = 1;
  routing.padding_id = -1;
  return routing;
}

std::vector<moer_routing> settings_for_each_kernel(int width) {
  std::vector<moer_routing> all;
  for (const int keys : {2, 4, 8, 12, 16, 32, 33}) {
    const int experts = keys * width;
    all.push_back(settings(experts, 8, MOER_SCORING_SOFTMAX));
    all.push_back(settings(experts, width, MOER_SCORING_SIGMOID));
    for (const int groups : {2, 8, width}) {
      all.push_back(settings(experts, 6, MOER_SCORING_SIGMOID, groups));
    }
    all.push_back(settings(experts / 3 * 3, 6, MOER_SCORING_SQRTSOFTPLUS, 3));
  }
  all.push_back(settings(MOER_MAX_EXPERTS, MOER_MAX_TOP_K, MOER_SCORING_SOFTMAX, 2048));
  return all;
}

Case plain_case(uint64_t seed, const moer_routing& routing, int64_t tokens, moer_dtype dtype) {
  Random random(seed);
  Case test{.seed = seed, .routing = routing, .in = {}, .out = {}};
  test.in.logits = normal(random, Tensor::matrix(dtype, tokens, routing.num_experts), 1);
  if (routing.use_correction_bias != 0) {
    test.in.correction_bias = normal(random, Tensor::vector(MOER_F32, routing.num_experts), 0.05F);
  }
  test.out.weights = Tensor::matrix(MOER_F32, tokens, routing.top_k);
  test.out.ids = Tensor::matrix(MOER_I32, tokens, routing.top_k);
  return test;
}

Case gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape) {
  Random random(~seed);
  Case test = plain_case(seed, routing, shape.tokens, MOER_F32);
  conformance::Inputs& in = test.in;
  in.logits = {};
  in.hidden_states =
      normal(random, Tensor::matrix(shape.hidden_dtype, shape.tokens, shape.hidden_size), 1);
  in.gate_weight = normal(
      random, Tensor::matrix(shape.weight_dtype, routing.num_experts, shape.hidden_size), 0.05F);
  in.gate_bias = normal(random, Tensor::vector(shape.weight_dtype, routing.num_experts), 0.1F);
  in.num_valid_tokens = Tensor::vector(MOER_I32, 1);
  in.num_valid_tokens.set_integer(0, 0, shape.tokens);
  test.out.logits = Tensor::matrix(MOER_F32, shape.tokens, routing.num_experts);
  return test;
}

}  // namespace moe_router::test
