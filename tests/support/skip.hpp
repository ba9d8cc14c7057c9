#pragma once

#include <iostream>
#include <string_view>

namespace moe_router::test {

// Says what can't run here and why; the test then returns. scripts/test repeats these lines.
inline void skip(std::string_view what, std::string_view reason) {
  std::cout << "SKIPPED " << what << ": " << reason << std::endl;
}

}  // namespace moe_router::test
