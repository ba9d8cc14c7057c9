#pragma once

#include <doctest/doctest.h>

#include "support/process.hpp"

namespace moe_router::test {

// What tests/abi/client.c prints.
constexpr const char* kClientOutput = "3 0.75 1 0.25\n";

// Runs a command with this build's tools, and gives its output.
inline std::string succeed(const std::vector<std::string>& command,
                           std::vector<std::string> environment = {}) {
  environment.insert(environment.begin(),
                     {"CC=" MOER_CC, "CXX=" MOER_CXX, "CMAKE_GENERATOR=" MOER_GENERATOR,
                      "MOE_ROUTER_PLUGIN_PATH="});
  const Finished finished = run(command, environment);
  REQUIRE_MESSAGE(finished.exit_code == 0, command.front() << ":\n"
                                                           << finished.out << finished.err);
  return finished.out;
}

inline bool has(const std::string& text, const std::string& words) {
  return text.find(words) != std::string::npos;
}

}  // namespace moe_router::test
