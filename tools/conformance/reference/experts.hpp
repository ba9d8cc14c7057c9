// docs/experts.md in float64, written plainly. It shares nothing with the backends.
#pragma once

#include <optional>

#include "cases/case.hpp"

namespace moe_router::conformance {

// A number, and how far the rounding that the contract allows may take a backend from it. Separate
// roundings add as squares, each at its largest.
struct Estimate {
  double value = 0;
  double squared_error = 0;
};

// A row of H for each token. It is empty where the contract promises nothing: for a token that
// meets a NaN, or overflows its type.
std::vector<std::vector<Estimate>> reference(const ExpertsCase& test);

// None for an empty slot.
std::optional<int64_t> expert_of_slot(const ExpertsCase& test, int64_t token, int64_t slot);

}  // namespace moe_router::conformance
