#pragma once

#include <string_view>

namespace moe_router::test {

// Says what can't run here and why; the test then returns. ctest counts the test case as skipped,
// unless it failed.
void skip(std::string_view what, std::string_view reason);

}  // namespace moe_router::test
