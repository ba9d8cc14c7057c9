// The library that has cuBLASLt's name here holds none of its functions.
#include <doctest/doctest.h>

#include "simulated/subject.hpp"

namespace moe_router::test {
namespace {

TEST_CASE("without a usable cuBLASLt our own GEMM serves every batch") {
  const Case test =
      gate_case(1, settings(64, 4, MOER_SCORING_SIGMOID), {70, 64, MOER_BF16, MOER_F32});
  const conformance::Target target = cuda().target(test);
  CHECK(rise(counts().launches, conformance::Call(test, target)) == 2);
  CHECK(counts().blas_handles == 0);
}

}  // namespace
}  // namespace moe_router::test
