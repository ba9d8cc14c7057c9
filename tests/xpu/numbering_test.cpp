#include "xpu/numbering.hpp"

#include <doctest/doctest.h>

namespace moe_router::xpu {
namespace {

using enum DeviceKind;
using Positions = std::vector<size_t>;

Positions positions_in(const std::vector<ListedDevice>& devices) { return numbered(devices); }

TEST_CASE("integrated GPUs are counted only where there is no discrete one, as in torch") {
  CHECK(positions_in({{kIntegrated, 0}, {kDiscrete, 0}, {kDiscrete, 0}}) == Positions{1, 2});
  CHECK(positions_in({{kIntegrated, 0}, {kDiscrete, 1}}) == Positions{1});
  CHECK(positions_in({{kCpu, 0}, {kIntegrated, 1}}) == Positions{1});
}

TEST_CASE("only the first platform with such a GPU is counted, as in torch") {
  CHECK(positions_in({{kDiscrete, 0}, {kDiscrete, 0}, {kDiscrete, 1}}) == Positions{0, 1});
}

TEST_CASE("OpenCL's devices are counted only where Level Zero has none") {
  CHECK(positions_in({{kOpenClDiscrete, 0}, {kIntegrated, 1}}) == Positions{1});
  CHECK(positions_in({{kCpu, 0}, {kOpenClIntegrated, 1}, {kOpenClDiscrete, 2}}) == Positions{2});
  CHECK(positions_in({{kUnusable, 0}, {kCpu, 1}}) == Positions{1});
}

TEST_CASE("there may be no device to count") {
  CHECK(positions_in({}).empty());
  CHECK(positions_in({{kUnusable, 0}}).empty());
}

}  // namespace
}  // namespace moe_router::xpu
