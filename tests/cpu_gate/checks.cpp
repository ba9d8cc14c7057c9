#include "cpu_gate/checks.hpp"

#include <doctest/doctest.h>

#include <cfenv>
#include <limits>
#include <thread>

#include "cases/generate.hpp"
#include "cases/typical.hpp"
#include "moe_router/kit/backend.hpp"
#include "support/paths.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace moe_router::test {
namespace {

using conformance::Level;
using conformance::Tensor;

constexpr std::array kFloats{MOER_F32, MOER_BF16, MOER_F16};

void set_hostile_float_mode() {
  std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
  constexpr unsigned kFlushAndDenormalsAreZero = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushAndDenormalsAreZero);
#endif
}

// One thread takes the even workers and the other the odd ones, from the top down.
void run_on_two_threads(void* pool, int64_t tasks, moer_task_fn run, void* context) {
  const int64_t workers = static_cast<moer_thread_pool*>(pool)->num_workers;
  const auto work = [=](int parity) {
    set_hostile_float_mode();
    for (int64_t task = tasks - 1; task >= 0; --task) {
      const auto worker = static_cast<int32_t>(workers - 1 - task % workers);
      if (worker % 2 == parity) run(context, task, worker);
    }
  };
  const std::jthread even(work, 0);
  const std::jthread odd(work, 1);
}

// The options as a plugin takes them.
struct DeviceArgs {
  explicit DeviceArgs(const CpuPlugin& plugin) {
    for (const auto& option : plugin.options) {
      keys.push_back(option.first.c_str());
      values.push_back(option.second.c_str());
    }
    const uint64_t flags = (plugin.named_uses ? MOER_DEVICE_USES_NAMED : 0) |
                           (plugin.exact_gate ? MOER_DEVICE_EXACT_GATE : 0);
    args = {sizeof(args), -1,
            nullptr,      std::ssize(keys),
            keys.data(),  values.data(),
            flags,        plugin.named_uses.value_or(0)};
  }
  std::vector<const char*> keys, values;
  moer_device_args args{};
};

}  // namespace

std::filesystem::path shipped_plugin(const std::string& name) {
  return build_dir() / "lib/moe_router" / ("libmoe_router_" + name + ".so");
}

std::string CpuPlugin::declines(bool automatic) const {
  const DeviceArgs device(*this);
  moer_probe_args args{sizeof(args), &device.args, automatic ? MOER_PROBE_AUTOMATIC : 0, 0, 0};
  std::array<char, 1024> message{};
  moer_error error{sizeof(error), message.data(), message.size()};
  plugin.probe(&args, &error);
  return message.data();
}

moer_backend_info CpuPlugin::info() const {
  const DeviceArgs device(*this);
  const moer_routing routing = gate_case({1, 1, 1}).routing;
  moer_create_args args{sizeof(args), &device.args, &routing, named_uses.value_or(kit::kAllUses),
                        nullptr};
  REQUIRE(plugin.create(&args, nullptr) == MOER_OK);
  auto info = kit::sized<moer_backend_info>();
  plugin.describe(args.backend, &info);
  plugin.destroy(args.backend);
  return info;
}

conformance::Target CpuPlugin::target(const Case& test, int workers) const {
  return with_workers(Subject::target(test), workers);
}

conformance::Target with_workers(conformance::Target target, int workers) {
  if (workers == 1) return target;
  const auto pool = std::make_shared<moer_thread_pool>();
  *pool = {sizeof(*pool), pool.get(), run_on_two_threads, workers};
  target.pool = pool.get();
  target.synchronize = [pool] {};  // keeps the pool alive
  return target;
}

Case CpuPlugin::adapted(Case test) const {
  if (in_place) test.gate_form = conformance::GateForm::kInPlace;
  test.exact_gate = test.exact_gate || exact_gate;
  return test;
}

Tensor CpuPlugin::route(const Case& given, int workers) const {
  const Case test = adapted(given);
  const conformance::Target made = target(test, workers);
  const conformance::Call call(test, made);
  made.route(call.args());
  const conformance::Verdict verdict = call.judge();
  REQUIRE_MESSAGE(verdict.level == Level::kIdentical, verdict.difference, "\nwith ", workers,
                  " workers, in ", test.describe());
  return call.outputs()["logits_out"];
}

Case gate_case(const Shape& shape) {
  Case test = conformance::typical_case(
      shape.experts * shape.hidden_size,
      conformance::plain_routing(static_cast<int>(shape.experts), 1, MOER_SCORING_SOFTMAX),
      {shape.tokens, shape.hidden, shape.hidden_size, shape.weight, shape.gap > 0, shape.gap});
  conformance::add_output(test, "logits_out", shape.gap);
  // A vector load that runs past the last row then faults.
  for (const auto& row : conformance::kRows<moer_route_args>) {
    test.in[row].edge = test.out[row].edge = conformance::Edge::kEndsAtGuard;
  }
  return test;
}

void check_seeded_cases(const CpuPlugin& plugin, int cases) {
  const kit::Served served = conformance::probe_backend(plugin.plugin, {plugin.options});
  const conformance::CaseOptions options{.uses = served.uses,
                                         .always = MOER_USE_HIDDEN_STATES,
                                         .max_logits = 20000,
                                         .settings = served.settings};
  for (int seed = 0; seed < cases; ++seed) {
    plugin.route(conformance::make_case(seed, options), 1 + seed % 3);
  }
}

void check_every_mix_of_types(const CpuPlugin& plugin) {
  for (const moer_dtype hidden : kFloats) {
    for (const moer_dtype weight : kFloats) {
      Case test = gate_case({32, 16, 64, hidden, weight});
      plugin.route(test);
      test = gate_case({35, 70, 77, hidden, weight, 3});
      test.gate_form = conformance::GateForm::kRefreshed;
      plugin.route(test);
    }
  }
}

void check_every_way_to_share_the_work(const CpuPlugin& plugin) {
  const std::initializer_list<std::pair<Shape, int>> ways = {
      {{1, 200, 5500, MOER_BF16, MOER_BF16, 1}, 2},  // experts, with a short last panel
      {{32, 128, 512}, 2},                           // experts, with nothing to pad
      {{33, 130, 500, MOER_F32, MOER_F32, 2}, 2},
      {{75, 100, 420}, 3},  // experts, in several blocks of rows
      {{140, 65, 500}, 7},  // experts and rows
      {{131, 40, 420}, 2},  // rows
      {{600, 16, 224}, 2},  // rows, in several blocks for each worker
      {{600, 5, 33}, 1}};
  for (const auto& [shape, workers] : ways) plugin.route(gate_case(shape), workers);
}

void check_that_rows_stay_apart(const CpuPlugin& plugin) {
  for (const moer_dtype dtype : kFloats) {
    Case test = plugin.adapted(gate_case({33, 60, 1021, dtype, dtype}));
    const Tensor clean = plugin.route(test);
    test.in["hidden_states"].set_number(1, 0, std::numeric_limits<float>::quiet_NaN());
    test.in["hidden_states"].set_number(32, 0, std::numeric_limits<float>::infinity());
    const conformance::Target target = plugin.target(test);
    const conformance::Call call(test, target);
    target.route(call.args());
    const Tensor spoilt = call.outputs()["logits_out"];
    for (int64_t expert = 0; expert < spoilt.columns; ++expert) {
      CHECK(std::isnan(spoilt.number(1, expert)));
      CHECK(std::isinf(spoilt.number(32, expert)));
      for (const int row : {0, 2, 31}) CHECK(spoilt.bits(row, expert) == clean.bits(row, expert));
    }
  }
}

void check_that_f32_is_not_narrowed(const CpuPlugin& plugin) {
  constexpr float kNeedsF32 = 1 + 0x1p-20F;
  for (const auto& [hidden, weight] :
       {std::pair{MOER_F32, MOER_F32}, {MOER_BF16, MOER_F32}, {MOER_F32, MOER_BF16}}) {
    Case test = gate_case({64, 64, 64, hidden, weight});
    for (int64_t row = 0; row < 64; ++row) {
      for (int64_t column = 0; column < 64; ++column) {
        test.in["hidden_states"].set_number(row, column, weight == MOER_F32 ? 1 : kNeedsF32);
        test.in["gate_weight"].set_number(row, column, row == column ? kNeedsF32 : 0);
      }
    }
    CHECK(plugin.route(test).number(63, 63) == kNeedsF32);
  }
}

void check_the_gate_alone(const CpuPlugin& plugin) {
  for (const auto& [tokens, workers] : {std::pair{1, 1}, {9, 2}, {70, 1}, {140, 3}}) {
    const Case routed = plugin.adapted(gate_case({tokens, 125, 1000, MOER_BF16, MOER_BF16, 1}));
    const conformance::Target target = plugin.target(routed, workers);
    const conformance::CallOf<moer_logits_args> call(conformance::logits_case(routed), target);
    call.run();
    CHECK(call.damage() == "");
    CHECK((call.outputs()["logits_out"] == plugin.route(routed, workers)));
  }
}

uint64_t workspace_size(const conformance::Call& call, const conformance::Target& target,
                        int64_t tokens) {
  moer_workspace_args args{sizeof(args),           tokens, call.args().gate, target.pool, 0, 0,
                           call.args().gate_weight};
  target.workspace(args);
  return args.size;
}

void check_workspace_is_bounded(const CpuPlugin& plugin) {
  const Case test = plugin.adapted(gate_case({1, 130, 700}));
  for (const int workers : {1, 2, 7, 500}) {
    const conformance::Target target = plugin.target(test, workers);
    const conformance::Call call(test, target);
    const auto size_for = [&](int64_t tokens) { return workspace_size(call, target, tokens); };
    for (int64_t tokens = 1; tokens < 10000; tokens += 1 + tokens / 100) {
      REQUIRE(size_for(tokens - 1) <= size_for(tokens));
    }
    CHECK(size_for(10000) == size_for(1000000));
    CHECK(size_for(10000) == size_for(std::numeric_limits<int64_t>::max()));
  }
}

}  // namespace moe_router::test
