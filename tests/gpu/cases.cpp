#include "gpu/cases.hpp"

#include <dlfcn.h>

#include <future>

#include "cases/typical.hpp"

namespace moe_router::test {
namespace {

using conformance::Tensor;

constexpr std::array kFloats{MOER_F32, MOER_BF16, MOER_F16};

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
  if (call.outputs()["ids"].bytes != test.out["ids"].bytes) {
    throw std::runtime_error("route ran its work while a graph was recording it");
  }
  for (const int64_t valid : {shape.tokens, shape.tokens / 2, int64_t{0}, int64_t{1}}) {
    test = gate_case(test.seed + 1, routing, shape);
    test.in["num_valid_tokens"].set_integer(0, 0, valid);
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
    test.in["gate_weight"] = first.in["gate_weight"];
    test.in["gate_bias"] = first.in["gate_bias"];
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
  moer_routing routing = conformance::plain_routing(experts, top_k, scoring_func);
  routing.renormalize = 1;
  routing.use_correction_bias = scoring_func == MOER_SCORING_SOFTMAX ? 0 : 1;
  routing.num_expert_group = groups;
  routing.topk_group = (groups + 1) / 2;
  routing.group_score = MOER_GROUP_SCORE_TOP2_SUM;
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
  return conformance::typical_case(seed, routing, {tokens, dtype});
}

Case gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape) {
  Case test = conformance::typical_case(
      seed, routing,
      {shape.tokens, shape.hidden_dtype, shape.hidden_size, shape.weight_dtype, true});
  test.in["num_valid_tokens"] = Tensor::vector(MOER_I32, 1);
  test.in["num_valid_tokens"].set_integer(0, 0, shape.tokens);
  conformance::add_output(test, "logits_out");
  return test;
}

}  // namespace moe_router::test
