// Seeded cases. One seed and one set of options give the same case on every machine.
#pragma once

#include <optional>

#include "cases/case.hpp"

namespace moe_router::conformance {

struct CaseOptions {
  moer_uses uses = 0;                        // the optional tensors that a case may pass
  moer_uses always = 0;                      // those that it must, where they can go together
  int64_t max_logits = 300000;               // bounds T * E, down to T = 1
  std::optional<moer_routing> routing = {};  // in place of random settings
  std::optional<int64_t> tokens = {};        // in place of a random T
};

Case make_case(uint64_t seed, const CaseOptions& options);

// The settings that make_case draws for a seed.
moer_routing settings_of(uint64_t seed);

}  // namespace moe_router::conformance
