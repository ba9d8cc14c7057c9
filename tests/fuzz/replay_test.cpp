#include <doctest/doctest.h>

#include "support/paths.hpp"
#include "targets.hpp"

namespace moe_router::test {

TEST_CASE("the fuzzers' seeds, and the inputs that once found faults, are read or refused") {
  for (const FuzzTarget& target : kFuzzTargets) {
    const auto folder = source_dir() / "tests/fuzz/inputs" / target.name;
    REQUIRE_FALSE(std::filesystem::is_empty(folder));
    for (const auto& input : std::filesystem::directory_iterator(folder)) {
      INFO(input.path().string());
      CHECK_NOTHROW(target.run(read_file(input)));
    }
  }
}

}  // namespace moe_router::test
