// Real child processes.
#pragma once

#include <string>
#include <vector>

namespace moe_router::test {

struct Finished {
  int exit_code;  // 128 + the signal if one ended it
  std::string out;
  std::string err;
};

// Runs a program to its end. `environment` holds NAME=VALUE entries to add.
Finished run(const std::vector<std::string>& command,
             const std::vector<std::string>& environment = {});

}  // namespace moe_router::test
