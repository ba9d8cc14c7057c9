// The suite that any backend must pass. docs/backends.md says what it checks.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "moe_router/router.hpp"

namespace moe_router::conformance {

// Case n comes from seed n.
struct Seeds {
  uint64_t first;
  uint64_t count;
};

struct Finding {
  std::string what;
  std::string description;  // of the case
  Seeds repeat;             // the fewest cases known to show it
};

struct Report {
  std::string backend;
  std::string served;
  uint64_t identical = 0;
  uint64_t right = 0;  // the identical ones included
  uint64_t refused = 0;
  int refusal_checks = 0;
  std::vector<Finding> failures;
  std::optional<Finding> first_refused;
  std::optional<Finding> first_inexact;

  [[nodiscard]] uint64_t ran() const { return right + failures.size(); }
  [[nodiscard]] bool is_right() const { return failures.empty() && right > 0; }
  [[nodiscard]] bool is_identical() const { return is_right() && identical == right; }
};

// `config` names the backend, its device and its options. If it has routing settings, every case
// takes them. `patience` is for one case. A hang ends the run, as do a few failures.
// Throws Error if the backend cannot run at all.
//
// Only child processes open the backend. CUDA and SYCL do not survive a fork, so the calling
// process must not have used them.
Report run_suite(Config config, Seeds seeds, std::chrono::seconds patience,
                 const std::function<void(uint64_t done)>& progress);

}  // namespace moe_router::conformance
