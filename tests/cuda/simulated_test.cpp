// What the plugin asks of CUDA, seen from the simulated device. gpu_check covers its answers.
#include <doctest/doctest.h>

#include <thread>

#include "gpu/checks.hpp"
#include "gpu_check/outcome.hpp"
#include "gpu_check/stream.hpp"
#include "moe_router/kit/structs.hpp"
#include "simulated/device.hpp"

namespace moe_router::test {
namespace {

using simulated::counts;

const moer_routing kRouting = settings(64, 4, MOER_SCORING_SIGMOID);

Subject cuda(const moer_stream* stream = nullptr, conformance::BackendOptions options = {}) {
  return {open_plugin(MOER_SIMULATED_PLUGIN), std::move(options), stream};
}

// What probing says of "cuda:index", or nothing.
std::string refusal_of(int64_t index, const moer_stream* stream = nullptr) {
  char message[200] = "";
  moer_error error{sizeof(error), message, sizeof(message)};
  const moer_device_args device{sizeof(device), index, stream, 0, nullptr, nullptr, 0, 0};
  moer_probe_args args{sizeof(args), &device, 0, 0, 0};
  cuda().plugin.probe(&args, &error);
  return message;
}

// By how much routing the case raises one of the counts.
int rise(std::atomic<int>& count, const Subject& subject, const Case& test) {
  const conformance::Target target = subject.target(test);
  const conformance::Call call(test, target);
  const int before = count;
  target.route(call.args());
  const int after = count;
  require_identical(call.judge(), test);
  return after - before;
}

TEST_CASE("route neither allocates, waits nor searches for an algorithm") {
  const Case test = gate_case(1, kRouting, {19, 77, MOER_F16, MOER_BF16});
  CHECK(rise(counts().allocations, cuda(), test) == 0);
  CHECK(rise(counts().waits, cuda(), test) == 0);
  CHECK(rise(counts().algorithm_searches, cuda(), test) == 0);
}

TEST_CASE("an algorithm that does not fit the batch is replaced") {
  const Case test = gate_case(1, kRouting, {3, 64, MOER_BF16, MOER_BF16});
  CHECK(rise(counts().algorithm_searches, cuda(), test) == 1);
}

TEST_CASE("aligned hidden states of the weight's type are not copied") {
  CHECK(rise(counts().launches, cuda(), gate_case(1, kRouting, {9, 64, MOER_F16, MOER_F16})) == 1);
  CHECK(rise(counts().launches, cuda(), gate_case(1, kRouting, {9, 64, MOER_F16, MOER_F32})) == 2);
}

TEST_CASE("no rows launch nothing, even without the host") {
  const Case test = plain_case(1, kRouting, 0, MOER_F32);
  const moer_plugin& plugin = cuda().plugin;
  const moer_device_args device{sizeof(device), -1, nullptr, 0, nullptr, nullptr, 0, 0};
  moer_create_args create{sizeof(create), &device, &test.routing, 0, nullptr};
  REQUIRE(plugin.create(&create, nullptr) == MOER_OK);
  const conformance::Target memory;
  const int before = counts().launches;
  CHECK(plugin.route(create.backend, &conformance::Call(test, memory).args(), nullptr) == MOER_OK);
  CHECK(counts().launches == before);
  plugin.destroy(create.backend);
}

TEST_CASE("the workspace stops growing, and a larger batch is routed in parts") {
  const Case test =
      gate_case(1, settings(MOER_MAX_EXPERTS, 1, MOER_SCORING_SOFTMAX), {1, 8, MOER_F16, MOER_F16});
  CHECK(workspace_size(cuda(), test, 1) < workspace_size(cuda(), test, 100));
  CHECK(workspace_size(cuda(), test, 20000) == workspace_size(cuda(), test, INT64_MAX));
  Case large = gate_case(1, settings(8, 1, MOER_SCORING_SOFTMAX), {16390, 8, MOER_F16, MOER_F16});
  CHECK(rise(counts().products, cuda(), large) == 2);
}

TEST_CASE("a router uses its stream's device, and leaves the thread's own as it was") {
  require(cudaSetDevice(1));
  const Stream stream;
  require(cudaSetDevice(0));
  const auto route_from = [&](int device) {
    CHECK_NOTHROW(cuda(stream.get()).check(gate_case(1, kRouting, {5, 40, MOER_F32, MOER_BF16})));
    CHECK(simulated::current_device() == device);
  };
  route_from(0);
  std::thread(route_from, -1).join();
}

TEST_CASE("only sm_90 code is launched early, unless serial_launch is set") {
  const Case test = plain_case(1, kRouting, 5, MOER_F32);
  std::atomic<int>& early = counts().programmatic_launches;
  require(cudaSetDevice(1));
  CHECK(rise(early, cuda(), test) == 0);
  require(cudaSetDevice(0));
  CHECK(rise(early, cuda(), test) == (CUDART_VERSION >= 12030 ? 1 : 0));
  CHECK(rise(early, cuda(nullptr, {{"serial_launch", "true"}}), test) == 0);
}

TEST_CASE("a wrong device, stream or option is refused by name") {
  require(cudaSetDevice(0));
  const Stream stream;
  CHECK(refusal_of(1).empty());
  CHECK(mentions(refusal_of(2), "is sm_75, wanted sm_80"));
  CHECK(mentions(refusal_of(3), "cuda:3 does not exist"));
  CHECK(mentions(refusal_of(1, stream.get()), "the stream is on cuda:0"));
  const moer_stream queue{sizeof(queue), MOER_STREAM_SYCL, 8, nullptr};
  CHECK(mentions(refusal_of(0, &queue), "MOER_STREAM_CUDA"));
  CHECK(mentions(cuda(nullptr, {{"max_isa", "avx2"}}).refusal(), "max_isa"));
}

TEST_CASE("routers and gates give back their memory") {
  const int held = counts().allocations - counts().frees;
  cuda().check(gate_case(1, kRouting, {5, 40, MOER_F32, MOER_BF16}));
  CHECK(counts().allocations - counts().frees == held);
}

TEST_CASE("gpu-check names each target that an H100 or H200 misses") {
  for (const std::string gpu : {"NVIDIA H100 80GB HBM3", "NVIDIA H200"}) {
    const Outcome outcome = outcome_of(gpu, {"first", "second"});
    CHECK(outcome.exit_code == 3);
    CHECK(mentions(outcome.line, "first; second"));
    CHECK(outcome_of(gpu, {}).exit_code == 0);
  }
  const Outcome other = outcome_of("NVIDIA A100", {"first"});
  CHECK(other.exit_code == 0);
  CHECK(mentions(other.line, "not judged"));
}

}  // namespace
}  // namespace moe_router::test
