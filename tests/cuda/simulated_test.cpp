// What the plugin asks of CUDA, seen from the simulated device. gpu_check covers its answers.
#include <doctest/doctest.h>

#include <optional>
#include <thread>

#include "gpu_check/outcome.hpp"
#include "gpu_check/stream.hpp"
#include "moe_router/kit/structs.hpp"
#include "simulated/subject.hpp"

namespace moe_router::test {
namespace {

const moer_routing kRouting = settings(64, 4, MOER_SCORING_SIGMOID);

// What probing says of "cuda:index", or nothing.
std::string refusal_of(int64_t index, const moer_stream* stream = nullptr) {
  char message[200] = "";
  moer_error error{sizeof(error), message, sizeof(message)};
  const moer_device_args device{sizeof(device), index, stream, 0, nullptr, nullptr, 0, 0};
  moer_probe_args args{sizeof(args), &device, 0, 0, 0};
  cuda().plugin.probe(&args, &error);
  return message;
}

// A router whose `uses` were named, unless the flags say otherwise.
std::shared_ptr<moer_backend> create(moer_uses uses, uint64_t flags = MOER_DEVICE_USES_NAMED) {
  const moer_device_args device{sizeof(device), -1, nullptr, 0, nullptr, nullptr, flags, uses};
  moer_create_args args{sizeof(args), &device, &kRouting, uses, nullptr};
  REQUIRE(cuda().plugin.create(&args, nullptr) == MOER_OK);
  return {args.backend, cuda().plugin.destroy};
}

TEST_CASE("route neither allocates, waits nor searches for an algorithm") {
  const Case test = gate_case(1, kRouting, {19, 77, MOER_F16, MOER_BF16});
  CHECK(rise(counts().allocations, cuda(), test) == 0);
  CHECK(rise(counts().waits, cuda(), test) == 0);
  CHECK(rise(counts().algorithm_searches, cuda(), test) == 0);
}

TEST_CASE("an algorithm that does not fit the batch is replaced") {
  const Case test = gate_case(1, kRouting, {33, 64, MOER_BF16, MOER_BF16});
  CHECK(rise(counts().algorithm_searches, cuda(), test) == 1);
}

TEST_CASE("aligned hidden states of the weight's type are not copied") {
  CHECK(rise(counts().launches, cuda(), gate_case(1, kRouting, {19, 64, MOER_F16, MOER_F16})) == 1);
  CHECK(rise(counts().launches, cuda(), gate_case(1, kRouting, {19, 64, MOER_F16, MOER_F32})) == 2);
}

TEST_CASE("small batches take our own GEMM, and large ones cuBLASLt's unless the gate is exact") {
  const auto gemms = [](const Case& test) { return rise(counts().gemms, cuda(), test); };
  CHECK(gemms(gate_case(1, kRouting, {16, 64, MOER_BF16, MOER_BF16})) == 0);
  CHECK(gemms(gate_case(1, kRouting, {17, 64, MOER_BF16, MOER_BF16})) == 1);
  CHECK(gemms(exact_gate_case(1, kRouting, {17, 64, MOER_BF16, MOER_BF16})) == 0);
}

TEST_CASE("DeepSeek-V3's decode step takes two launches, and gives the contract's bits") {
  for (const int64_t tokens : {1, 16}) {
    const Case test = exact_gate_case(1, settings(256, 8, MOER_SCORING_SIGMOID, 8),
                                      {tokens, 7168, MOER_BF16, MOER_BF16});
    CHECK(rise(counts().launches, cuda(), in_place(test)) == 2);
  }
}

TEST_CASE("our own GEMM serves where cuBLASLt has no algorithm") {
  simulated::faults().no_algorithm = true;
  CHECK(rise(counts().gemms, cuda(), gate_case(1, kRouting, {40, 64, MOER_BF16, MOER_F32})) == 0);
  simulated::faults().no_algorithm = false;
}

TEST_CASE(
    "a weight read in place reaches cuBLASLt once a gate was prepared, in the same workspace") {
  for (const moer_dtype hidden : kFloats) {
    for (const moer_dtype weight : kFloats) {
      Case test = gate_case(1, settings(61, 4, MOER_SCORING_SOFTMAX), {40, 64, hidden, weight});
      const conformance::Target target = cuda().target(in_place(test));
      const conformance::Call call(in_place(test), target);
      CHECK(rise(counts().gemms, call) == 0);
      conformance::Call(test, target).run();
      CHECK(rise(counts().gemms, call) == 1);
      CHECK(rise(counts().allocations, call) == 0);
    }
  }
}

TEST_CASE("cuBLASLt is opened at create only if uses names the gate") {
  const auto opens = [](uint64_t flags, moer_uses uses) {
    const int before = counts().blas_handles;
    const auto router = create(uses, flags);
    return counts().blas_handles > before;
  };
  CHECK(opens(MOER_DEVICE_USES_NAMED, MOER_USE_HIDDEN_STATES));
  CHECK_FALSE(opens(MOER_DEVICE_USES_NAMED, MOER_USE_PLAN));
  CHECK_FALSE(opens(0, MOER_USE_HIDDEN_STATES));
  CHECK_FALSE(opens(MOER_DEVICE_USES_NAMED | MOER_DEVICE_EXACT_GATE, MOER_USE_HIDDEN_STATES));
}

TEST_CASE("a device that rounds differently is refused at create") {
  simulated::faults().rounds_badly = true;
  CHECK(mentions(cuda().refusal(), "does not round as IEEE 754 says"));
  simulated::faults().rounds_badly = false;
}

TEST_CASE("a router may be created while a stream captures a graph") {
  const Stream stream;
  CHECK(stream.capture([&] { CHECK(cuda(stream.get()).refusal().empty()); }).nodes == 0);
  std::shared_ptr<moer_backend> with_blas;
  CHECK(stream.capture([&] { with_blas = create(MOER_USE_HIDDEN_STATES); }).nodes == 0);
}

TEST_CASE("a gate and device memory may be freed while a stream captures a graph") {
  const Stream stream;
  const Case test = gate_case(1, kRouting, {5, 40, MOER_F32, MOER_BF16});
  const conformance::Target target = cuda(stream.get()).target(test);
  const int held = counts().allocations - counts().frees;
  std::optional<conformance::Call> call(std::in_place, test, target);
  CHECK(stream.capture([&] { call.reset(); }).nodes == 0);
  CHECK(counts().allocations - counts().frees == held);
}

TEST_CASE("a router closes cuBLASLt in its own context, from any thread") {
  const int open = counts().blas_handles;
  require(cudaSetDevice(1));
  std::shared_ptr<moer_backend> router = create(MOER_USE_HIDDEN_STATES);
  require(cudaSetDevice(0));
  std::thread([&] {
    router.reset();
    CHECK(simulated::current_device() == -1);
  }).join();
  CHECK(counts().blas_handles == open);
}

TEST_CASE("no rows launch nothing, even without the host") {
  const Case test = plain_case(1, kRouting, 0, MOER_F32);
  const moer_plugin& plugin = cuda().plugin;
  const auto router = create(0);
  const conformance::Target memory;
  const int before = counts().launches;
  CHECK(plugin.route(router.get(), &conformance::Call(test, memory).args(), nullptr) == MOER_OK);
  CHECK(counts().launches == before);
}

TEST_CASE("the workspace stops growing, and a larger batch is routed in parts") {
  const Case test =
      gate_case(1, settings(MOER_MAX_EXPERTS, 1, MOER_SCORING_SOFTMAX), {1, 8, MOER_F16, MOER_F16});
  CHECK(workspace_size(cuda(), test, 1) < workspace_size(cuda(), test, 100));
  CHECK(workspace_size(cuda(), test, 20000) == workspace_size(cuda(), test, INT64_MAX));
  Case large = gate_case(1, settings(8, 1, MOER_SCORING_SOFTMAX), {16404, 8, MOER_F16, MOER_F16});
  CHECK(rise(counts().gemms, cuda(), large) == 2);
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

TEST_CASE("experts is refused by name") { CHECK_NOTHROW(check_experts_refused(cuda())); }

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
