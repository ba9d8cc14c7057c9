// Which cuBLASLt the plugin loads, and when.
#include <doctest/doctest.h>

#include "simulated/subject.hpp"

namespace moe_router::test {
namespace {

bool is_loaded(int release) {
  const std::string file = "libcublasLt.so." + std::to_string(release);
  return dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
}

TEST_CASE("no call loads cuBLASLt, and preparing a gate takes the release that the process has") {
  const moer_routing routing = settings(64, 4, MOER_SCORING_SIGMOID);
  const GateShape shape{40, 64, MOER_BF16, MOER_BF16};
  CHECK(rise(counts().gemms, cuda(), in_place(gate_case(1, routing, shape))) == 0);
  CHECK(rise(counts().gemms, cuda(), exact_gate_case(1, routing, shape)) == 0);
  CHECK_FALSE(is_loaded(12));
  CHECK_FALSE(is_loaded(13));

  constexpr int kBuiltFor = CUDART_VERSION / 1000;
  const char* other = kBuiltFor == 12 ? "libcublasLt.so.13" : "libcublasLt.so.12";
  REQUIRE(dlopen(other, RTLD_NOW | RTLD_LOCAL) != nullptr);
  CHECK(rise(counts().gemms, cuda(), gate_case(1, routing, shape)) == 1);
  CHECK_FALSE(is_loaded(kBuiltFor));
}

}  // namespace
}  // namespace moe_router::test
