#include "gpu/checks.hpp"

#include <future>

namespace moe_router::test {

void check_random(const Subject& subject, int count, int64_t max_logits) {
  // Each GPU backend serves every tensor and setting of route.
  const conformance::CaseOptions options{
      .uses = kit::kKnown.uses, .max_logits = max_logits, .settings = kit::kKnown.settings};
  for (int seed = 0; seed < count; ++seed) {
    subject.check(conformance::make_case(seed, options));
    if (seed % 8 == 0) subject.check(conformance::draw_case<moer_logits_args>(seed, options));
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

void check_exact_gate(const Subject& subject) {
  uint64_t seed = 0;
  const auto check = [&](int experts, const GateShape& shape) {
    Case test = exact_gate_case(++seed, settings(experts, 1, MOER_SCORING_SOFTMAX), shape);
    if (seed % 2 == 0) test = in_place(test);
    subject.check(test);
    if (seed % 3 == 0) subject.check(conformance::logits_case(test));
  };
  for (const int64_t tokens : {1, 4, 5, 17, 63, 65}) {
    for (const int64_t hidden_size : {7, 256, 264, 515}) {
      check(tokens < 20 ? 33 : 67, {tokens, hidden_size, kFloats[seed % 3], kFloats[seed / 3 % 3]});
    }
  }
  for (const int64_t tokens : {1, 4, 5, 16, 19}) {
    for (const int64_t hidden_size : {8, 520})
      check(49, {tokens, hidden_size, MOER_BF16, MOER_BF16});
  }
  // On both sides of the number of chains that are loaded at once.
  for (const int64_t chains : {31, 32, 33}) check(3, {2, chains * 256, MOER_BF16, MOER_BF16});
  check(1100, {2, 264, MOER_F32, MOER_F32});   // the general selection kernel adds the chains
  check(67, {65, 1032, MOER_F16, MOER_BF16});  // on the stand-in, one block takes every chain

  // A chain that underflows to -0 is added to +0, so a bias of -0 leaves +0.
  Case tiny =
      exact_gate_case(0, settings(1, 1, MOER_SCORING_SOFTMAX), {1, 256, MOER_BF16, MOER_BF16});
  for (int column = 0; column < 256; ++column) {
    tiny.in["hidden_states"].set_number(0, column, 1e-30F);
    tiny.in["gate_weight"].set_number(0, column, -1e-30F);
  }
  tiny.in["gate_bias"].set_number(0, 0, -0.0F);
  subject.check(tiny);
}

void check_random_dispatch(const Subject& subject, int count, int64_t max_elements) {
  for (int seed = 0; seed < count; ++seed) {
    subject.check(conformance::draw_case<moer_plan_args>(
        seed, {.uses = kit::kKnown.uses, .max_logits = max_elements / 4}));
    subject.check(
        conformance::draw_case<moer_permute_args>(seed, {.max_logits = max_elements / 4}));
    subject.check(
        conformance::draw_case<moer_combine_args>(seed, {.max_logits = max_elements / 4}));
  }
}

void check_dispatch_types(const Subject& subject) {
  uint64_t seed = 0;
  for (const moer_dtype dtype : kFloats) {
    for (const int64_t hidden_size : {8, 37, 1032}) {
      const conformance::PlanCase plan = even_plan_case(++seed, 2, hidden_size == 8 ? 19 : 3, 9, 2);
      subject.check(permute_case(plan, hidden_size, dtype));
      subject.check(combine_case(plan, hidden_size, dtype));
    }
  }
}

void check_plan_sizes(const Subject& subject) {
  uint64_t seed = 0;
  for (const int experts : {1, 256, 1600, MOER_MAX_PLAN_EXPERTS}) {
    for (const int64_t slots : {0, 33, 1024, 1025, 4100}) {
      subject.check(even_plan_case(++seed, slots, 1, experts, slots == 33 ? 1024 : 3));
    }
  }
  // Where the plan of few slots ends, at both warp widths. The engines take fewer outputs.
  for (const int64_t slots : {128, 129, 256, 257}) {
    for (const moer_empty_slots empty_slots : {MOER_EMPTY_SLOTS_DROP, MOER_EMPTY_SLOTS_FIRST}) {
      conformance::PlanCase test =
          even_plan_case(++seed, slots, 1, slots % 2 == 0 ? 7 : 511, 16, empty_slots);
      subject.check(test);
      test.out["counts"] = test.out["offsets"] = {};
      test.out["num_empty_blocks"] = test.out["num_padded"];
      subject.check(test);
    }
  }
  // The counters of eight warps fill shared memory at 1534 experts.
  for (const int experts : {1533, 1534, 1535}) {
    subject.check(even_plan_case(++seed, 1024, 1, experts, 3));
  }
  conformance::PlanCase crowded = even_plan_case(0, 2200, 8, 256, 16);
  for (int64_t slot = 0; slot < 2200 * 8; ++slot)
    crowded.in["ids"].set_integer(slot / 8, slot % 8, 77);
  subject.check(crowded);
}

namespace {

// Records the call that make(0) gives, and replays it on the inputs of other seeds.
template <class Make>
void replay_with_other_inputs(const Subject& subject, const Recorder& record, Make make) {
  const auto first = make(0);
  const conformance::Target target = subject.target(first);
  conformance::CallOf call(first, target);
  const std::function<void()> replay = record([&] { call.run(); });
  if (call.outputs() != first.out) throw std::runtime_error("it ran while a graph was recording");
  for (const uint64_t seed : {1, 2}) {
    call.reload(make(seed));
    replay();
    require_identical(call.judge(), call.test());
  }
}

}  // namespace

void check_dispatch_replay(const Subject& subject, const Recorder& record) {
  const auto plan = [](uint64_t seed) { return even_plan_case(seed, 16, 8, 64, 4); };
  replay_with_other_inputs(subject, record, plan);
  replay_with_other_inputs(subject, record,
                           [](uint64_t seed) { return even_plan_case(seed, 300, 8, 64, 4); });
  replay_with_other_inputs(subject, record,
                           [&](uint64_t seed) { return permute_case(plan(seed), 64); });
  replay_with_other_inputs(subject, record,
                           [&](uint64_t seed) { return combine_case(plan(seed), 64); });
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

void check_experts_refused(const Subject& subject) {
  const conformance::DeviceChoice device{subject.options, subject.stream};
  if ((conformance::probe_backend(subject.plugin, device).uses & MOER_USE_EXPERTS) != 0) {
    throw std::runtime_error("the backend claims to serve experts");
  }
  try {
    conformance::create_backend(subject.plugin, device, settings(8, 2, MOER_SCORING_SOFTMAX),
                                MOER_USE_EXPERTS);
  } catch (const Error& error) {
    if (error.status() == MOER_UNSUPPORTED && mentions(error.what(), "does not serve experts"))
      return;
    throw;
  }
  throw std::runtime_error("a router for experts was created");
}

uint64_t workspace_size(const Subject& subject, const Case& test, int64_t max_tokens) {
  const conformance::Target router = subject.target(test);
  const conformance::Call call(test, router);
  moer_workspace_args query{sizeof(query), max_tokens, call.args().gate, nullptr, 0, 1, nullptr};
  router.workspace(query);
  return query.size;
}

}  // namespace moe_router::test
