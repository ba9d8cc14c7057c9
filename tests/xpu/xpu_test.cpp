// The real plugin, on an Intel GPU or else on the OpenCL CPU device.
#include <doctest/doctest.h>

#include <deque>
#include <future>

#include "caller.hpp"
#include "gpu/checks.hpp"
#include "moe_router/kit/error.hpp"

namespace moe_router::test {
namespace {

Subject xpu(conformance::BackendOptions options = {}, const moer_stream* stream = nullptr) {
  options.emplace_back("allow_cpu_device", "true");
  return {open_plugin(MOER_XPU_PLUGIN), options, stream};
}

const moer_routing kGrouped = settings(64, 6, MOER_SCORING_SIGMOID, 8);

TEST_CASE("xpu gives the reference's bits with sub-groups of 16 and 32") {
  for (const int width : {16, 32}) {
    CAPTURE(width);
    const Subject subject = xpu({{"sub_group_size", std::to_string(width)}});
    CHECK_NOTHROW(check_random(subject, 150, 20000));
    CHECK_NOTHROW(check_each_kernel(subject, width));
  }
}

TEST_CASE("the gate takes every pair of types") { CHECK_NOTHROW(check_gate_types(xpu())); }

TEST_CASE("the gate gives the contract's bits at every size where its kernel changes") {
  for (const char* width : {"16", "32"}) {
    CHECK_NOTHROW(check_exact_gate(xpu({{"sub_group_size", width}})));
  }
}

TEST_CASE("plan, permute and combine give the reference's bits") {
  for (const char* width : {"16", "32"}) {
    const Subject subject = xpu({{"sub_group_size", width}});
    CHECK_NOTHROW(check_random_dispatch(subject, 60, 50000));
    CHECK_NOTHROW(check_dispatch_types(subject));
    CHECK_NOTHROW(check_plan_sizes(subject));
  }
}

TEST_CASE("a recorded plan, permute and combine follow new ids") {
  CallersQueue queue(true);
  CHECK_NOTHROW(check_dispatch_replay(xpu({}, queue.stream()),
                                      [&](const auto& submit) { return queue.record(submit); }));
}

TEST_CASE("a batch larger than the workspace is routed in parts") {
  const Case test =
      gate_case(1, settings(4096, 2, MOER_SCORING_SOFTMAX), {1030, 2, MOER_BF16, MOER_F32});
  CHECK_NOTHROW(xpu().check(test));
  CHECK(workspace_size(xpu(), test, 1000000) == workspace_size(xpu(), test, 1030));
}

TEST_CASE("route queues its work on the caller's queue and does not wait") {
  for (const bool in_order : {true, false}) {
    CallersQueue queue(in_order);
    const Case test = gate_case(3, kGrouped, {33, 200, MOER_BF16, MOER_BF16});
    const conformance::Target target = xpu({}, queue.stream()).target(test);
    const conformance::Call call(test, target);
    CHECK(queue.runs_without_waiting([&] { target.route(call.args()); }));
    CHECK_NOTHROW(require_identical(call.judge(), test));
  }
}

TEST_CASE("a recorded graph follows new inputs, weights and token counts") {
  CallersQueue queue(true);
  CHECK_NOTHROW(check_replay(xpu({}, queue.stream()), kGrouped, {33, 200, MOER_BF16, MOER_F32},
                             [&](const auto& submit) { return queue.record(submit); }));
}

// A call whose gate the test can destroy early.
struct CallWithLooseGate {
  explicit CallWithLooseGate(const CallersQueue& queue)
      : target(lending_gates(xpu({}, queue.stream()).target(test))), call(test, target) {}

  conformance::Target lending_gates(conformance::Target plain) {
    plain.prepare_gate = [this, prepare = plain.prepare_gate](const moer_gate_args& args) {
      gate = prepare(args);
      return std::shared_ptr<moer_gate>(gate.get(), [](moer_gate*) {});
    };
    return plain;
  }

  Case test = gate_case(5, kGrouped, {33, 200, MOER_BF16, MOER_BF16});
  std::shared_ptr<moer_gate> gate;
  conformance::Target target;
  conformance::Call call;
};

TEST_CASE("freeing waits for the work on a caller's queue, and route does not wait for freeing") {
  for (const bool in_order : {true, false}) {
    for (const bool frees_gate : {true, false}) {
      CAPTURE(in_order);
      CAPTURE(frees_gate);
      CallersQueue first(in_order);
      CallersQueue second(&first);
      CallersQueue& queue = in_order ? second : first;
      CallWithLooseGate loose(first);
      const Case plain = plain_case(6, kGrouped, 3, MOER_F32);
      const conformance::Call meanwhile(plain, loose.target);
      std::shared_ptr<void> owner = loose.target.memory.allocate(64);
      if (frees_gate) owner = std::move(loose.gate);
      const auto route = [&](moer_route_args args) {
        args.stream = queue.stream();
        loose.target.route(args);
      };
      std::future<void> freed;
      CHECK(queue.runs_without_waiting([&] {
        route(loose.call.args());
        freed = std::async(std::launch::async, [&] { owner.reset(); });
        CHECK(freed.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
        route(meanwhile.args());
      }));
      freed.get();
      CHECK_NOTHROW(require_identical(loose.call.judge(), loose.test));
      CHECK_NOTHROW(require_identical(meanwhile.judge(), plain));
    }
  }
}

TEST_CASE("freeing waits for work on the last of hundreds of queues") {
  const CallersQueue first(true);
  CallWithLooseGate loose(first);
  std::deque<CallersQueue> queues;
  const auto route_on_new_queue = [&] {
    moer_route_args args = loose.call.args();
    args.stream = queues.back().stream();
    loose.target.route(args);
  };
  for (int i = 0; i < 200; ++i) {
    queues.emplace_back(&first);
    REQUIRE(queues.back().runs_without_waiting(route_on_new_queue));
  }
  std::future<void> freed;
  CHECK(queues.emplace_back(&first).runs_without_waiting([&] {
    route_on_new_queue();
    freed = std::async(std::launch::async, [&] { loose.gate.reset(); });
    CHECK(freed.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  }));
  freed.get();
  CHECK_NOTHROW(require_identical(loose.call.judge(), loose.test));
}

TEST_CASE("a gate may be destroyed while its queue records a graph") {
  CallersQueue queue(true);
  CallWithLooseGate loose(queue);
  const Case plain = plain_case(6, kGrouped, 3, MOER_F32);
  const conformance::Call recorded(plain, loose.target);
  loose.target.route(loose.call.args());
  const auto replay = queue.record([&] {
    loose.gate.reset();
    loose.target.route(recorded.args());
  });
  replay();
  CHECK_NOTHROW(require_identical(loose.call.judge(), loose.test));
  CHECK_NOTHROW(require_identical(recorded.judge(), plain));
}

TEST_CASE("threads share a router") { CHECK_NOTHROW(check_threads(xpu())); }

TEST_CASE("experts is refused by name") { CHECK_NOTHROW(check_experts_refused(xpu())); }

TEST_CASE("a wrong queue, device or option is refused by name") {
  const CallersQueue queue(true);
  moer_stream stream = *queue.stream();
  stream.runtime_major += 1;
  for (const char* part : {"oneAPI release", "setvars.sh", "-DMOER_XPU=ON in a new build folder"}) {
    CHECK(mentions(xpu({}, &stream).refusal(), part));
  }
  stream.kind = MOER_STREAM_CUDA;
  CHECK(mentions(xpu({}, &stream).refusal(), "MOER_STREAM_SYCL"));
  CHECK(mentions(xpu({{"sub_group_size", "8"}}).refusal(), "16 or 32"));
  CHECK(mentions(xpu({{"max_isa", "avx2"}}).refusal(), "max_isa"));

  const Case test = plain_case(4, kGrouped, 3, MOER_F32);
  const conformance::Target target = xpu().target(test);
  const conformance::Call call(test, target);
  moer_route_args args = call.args();
  args.stream = queue.stream();
  CHECK_THROWS_WITH(target.route(args),
                    "the queue has another device or context than the router was created with");
}

}  // namespace
}  // namespace moe_router::test
