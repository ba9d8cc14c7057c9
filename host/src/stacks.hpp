// Checks where the stacks of an experts' projection lie.
#pragma once

#include <span>

#include "regions.hpp"

namespace moe_router {

// For a projection whose types and shapes are right. No stack may overlap what the call writes.
void check_memory(const char* name, const moer_projection& projection,
                  std::span<const Region> written);

}  // namespace moe_router
