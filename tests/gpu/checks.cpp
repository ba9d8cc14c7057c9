#include "gpu/checks.hpp"

#include <future>

namespace moe_router::test {

void check_random(const Subject& subject, int count, int64_t max_logits) {
  const moer_uses uses = conformance::probe_backend(subject.plugin, {subject.options}).uses;
  for (int seed = 0; seed < count; ++seed) {
    subject.check(conformance::make_case(seed, {.uses = uses, .max_logits = max_logits}));
  }
}

void check_each_kernel(const Subject& subject, int width) {
  uint64_t seed = 0;
  for (const moer_routing& routing : settings_for_each_kernel(width)) {
    for (const moer_dtype dtype : kFloats) subject.check(plain_case(++seed, routing, 5, dtype));
    for (int i = 0; i < 6; ++i) {
      const moer_uses uses = i % 2 == 0 ? 0 : kEveryUseButTheGate;
      subject.check(
          conformance::make_case(++seed, {.uses = uses, .routing = routing, .tokens = 6}));
    }
  }
}

void check_gate_types(const Subject& subject) {
  uint64_t seed = 0;
  for (const moer_dtype hidden : kFloats) {
    for (const moer_dtype weight : kFloats) {
      subject.check(
          gate_case(++seed, settings(64, 4, MOER_SCORING_SIGMOID), {19, 512, hidden, weight}));
      subject.check(
          gate_case(++seed, settings(61, 4, MOER_SCORING_SOFTMAX), {3, 131, hidden, weight}));
    }
  }
}

void check_replay(const Subject& subject, const moer_routing& routing, const GateShape& shape,
                  const Recorder& record) {
  Case test = gate_case(0, routing, shape);
  const conformance::Target router = subject.target(test);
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

void check_threads(const Subject& subject) {
  const moer_routing routing = settings(64, 4, MOER_SCORING_SIGMOID);
  const Case first = gate_case(0, routing, {1, 64, MOER_BF16, MOER_BF16});
  const conformance::Target router = subject.target(first);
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

uint64_t workspace_size(const Subject& subject, const Case& test, int64_t max_tokens) {
  const conformance::Target router = subject.target(test);
  const conformance::Call call(test, router);
  moer_workspace_args query{sizeof(query), max_tokens, call.args().gate, nullptr, 0, 1, nullptr};
  router.workspace(query);
  return query.size;
}

}  // namespace moe_router::test
