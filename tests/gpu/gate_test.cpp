#include "gpu/gate/gate.hpp"

#include <doctest/doctest.h>

#include "gpu/counting_queue.hpp"
#include "gpu/stand_in_subject.hpp"

namespace moe_router::test {
namespace {

TEST_CASE("the gate gives the contract's bits at every size where its kernel changes") {
  for (const int width : {16, 32}) CHECK_NOTHROW(check_exact_gate(stand_in(width)));
}

TEST_CASE("the gate takes every pair of types") { CHECK_NOTHROW(check_gate_types(stand_in(32))); }

TEST_CASE("aligned bf16 has GEMMs of its own below 64 tokens") {
  const auto launch_for = [](int64_t tokens, int64_t stride, moer_dtype weight) {
    const CountingQueue queue;
    simt::ExactGemm({{nullptr, 7168, weight}, 256, 7168})
        .multiply(queue, {{nullptr, stride, MOER_BF16}, tokens, 7168}, nullptr);
    REQUIRE(queue.launches.size() == 1);
    return queue.launches.front();
  };
  CHECK(launch_for(4, 7168, MOER_BF16).is<simt::FewTokensDecodeGemm>());
  CHECK(launch_for(5, 7176, MOER_BF16).is<simt::SomeTokensDecodeGemm>());
  CHECK(launch_for(63, 7168, MOER_BF16).is<simt::SomeTokensDecodeGemm>());
  CHECK(launch_for(64, 7168, MOER_BF16).is<simt::ManyTokensGemm>());
  CHECK(launch_for(4, 7169, MOER_BF16).is<simt::FewTokensGemm>());
  CHECK(launch_for(5, 7168, MOER_F32).is<simt::SomeTokensGemm>());
}

TEST_CASE("the gate's workspace never shrinks as the batch grows, and stops at 16 MiB") {
  for (const int64_t experts : {1, 256, MOER_MAX_EXPERTS + MOER_MAX_SHARED_EXPERTS}) {
    const simt::ExactGemm gemm({{}, experts, MOER_MAX_HIDDEN_SIZE});
    uint64_t last = 0;
    for (int64_t tokens = 0; tokens < INT64_MAX / 2; tokens += 1 + tokens / 2) {
      CHECK(gemm.workspace(tokens).size >= last);
      last = gemm.workspace(tokens).size;
    }
    CHECK(last == 16 << 20);
  }
}

}  // namespace
}  // namespace moe_router::test
