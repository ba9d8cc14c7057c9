// Seeded cases. One seed and one set of options give the same case on every machine.
#pragma once

#include <optional>

#include "cases/case.hpp"

namespace moe_router::conformance {

struct CaseOptions {
  moer_uses uses = 0;                          // the optional tensors that a case may pass
  moer_uses always = 0;                        // those that it must, where they can go together
  int64_t max_logits = 300000;                 // bounds T * E, down to T = 1
  std::optional<moer_routing> routing = {};    // in place of random settings
  std::optional<int64_t> tokens = {};          // in place of a random T
  moer_settings settings = MOER_SETTINGS_1_0;  // what the random settings may need
  std::optional<bool> exact_gate = {};         // in place of has_exact_gate
};

Case make_case(uint64_t seed, const CaseOptions& options);

// A case of any operation. One that reads no routing settings still carries options.routing, so
// that the same router takes it, and grows with options.max_logits.
template <class Args>
CaseOf<Args> draw_case(uint64_t seed, const CaseOptions& options);
#define MOER_DECLARE_DRAW(name) \
  template <>                   \
  CaseOf<moer_##name##_args> draw_case(uint64_t seed, const CaseOptions& options);
MOER_FOR_EACH_OPERATION(MOER_DECLARE_DRAW)
#undef MOER_DECLARE_DRAW

// The first from `seed` on that has something to write.
template <class Args>
CaseOf<Args> draw_filled_case(uint64_t seed, const CaseOptions& options) {
  const auto* output = main_output<Args>();
  for (;; ++seed) {
    CaseOf<Args> test = draw_case<Args>(seed, options);
    if (output == nullptr || !test.out[*output].bytes.empty()) return test;
  }
}

// The settings that make_case draws for a seed.
moer_routing routing_of(uint64_t seed, moer_settings allowed = MOER_SETTINGS_1_0);
bool has_exact_gate(uint64_t seed, moer_settings allowed);

}  // namespace moe_router::conformance
