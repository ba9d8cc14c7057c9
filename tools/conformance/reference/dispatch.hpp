// docs/dispatch.md, written plainly. It shares nothing with the backends.
#pragma once

#include <optional>

#include "cases/case.hpp"

namespace moe_router::conformance {

Plan reference(const PlanCase& test);
// The rows from specified_rows on stay as they were.
Tensors<moer_permute_args> reference(const PermuteCase& test);
Tensors<moer_combine_args> reference(const CombineCase& test);

int64_t specified_rows(const PermuteCase& test);
// The row of expert_outputs that a slot takes; none for an empty slot.
std::optional<int64_t> row_of_slot(const CombineCase& test, int64_t token, int64_t slot);

}  // namespace moe_router::conformance
