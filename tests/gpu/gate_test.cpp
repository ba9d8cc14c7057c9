#include "gpu/gate/gate.hpp"

#include <doctest/doctest.h>

#include "gpu/stand_in_subject.hpp"

namespace moe_router::test {
namespace {

TEST_CASE("the gate gives the contract's bits at every size where its kernel changes") {
  for (const int width : {16, 32}) CHECK_NOTHROW(check_exact_gate(stand_in(width)));
}

TEST_CASE("the gate takes every pair of types") { CHECK_NOTHROW(check_gate_types(stand_in(32))); }

TEST_CASE("the gate's workspace never shrinks as the batch grows, and stops at 16 MiB") {
  for (const int64_t experts : {1, 256, MOER_MAX_EXPERTS + MOER_MAX_SHARED_EXPERTS}) {
    const simt::ExactProduct product({{}, experts, MOER_MAX_HIDDEN_SIZE});
    uint64_t last = 0;
    for (int64_t tokens = 0; tokens < INT64_MAX / 2; tokens += 1 + tokens / 2) {
      CHECK(product.workspace(tokens).size >= last);
      last = product.workspace(tokens).size;
    }
    CHECK(last == 16 << 20);
  }
}

}  // namespace
}  // namespace moe_router::test
