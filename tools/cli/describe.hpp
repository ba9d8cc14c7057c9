// What the host's JSON descriptions say, for `info`, `backends` and the other subcommands.
#pragma once

#include <string>

#include "moe_router/router.hpp"

namespace moe_router::cli {

struct BackendFacts {
  std::string name;
  std::string isa;
  std::string device_name;
  int threads = 0;  // 0 off the CPU
};

BackendFacts backend_facts(const Router& router);

// Two lines that say what runs, and on what.
void print_heading(const Router& router);

// Sets `uses` unless the config does, so that `auto` and lists pick a backend that serves the call.
// It clears `gate_scale`, which is in the call's gate by now.
void fit_to_call(Config& config, moer_uses uses);

}  // namespace moe_router::cli
