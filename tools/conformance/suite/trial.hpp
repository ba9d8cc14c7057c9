// One case of the suite, in the process that holds the backend.
#pragma once

#include "suite/suite.hpp"

namespace moe_router::conformance {

// What a child process tells the suite. A case ends with one of the last five.
enum class News : int32_t {
  kBackend,   // its name, instruction set and path
  kServed,    // what it declares
  kCase,      // the description of the case now running
  kRefusals,  // how many were checked
  kRefused,
  kIdentical,
  kRight,
  kWrong,
  kUnusable,  // the backend cannot be opened or run at all
};
using Tell = std::function<void(News, const std::string&)>;

// Runs cases until one fails. The first that the backend accepts also check its refusals and
// its properties.
void run_trials(Config& config, Seeds seeds, const Tell& tell);

}  // namespace moe_router::conformance
