// What a backend promises beyond the outputs of one call. Each check gives its fault, or nothing.
#pragma once

#include "cases/generate.hpp"
#include "driver/call.hpp"

namespace moe_router::conformance {

// Called with each case before it runs, since it may crash.
using Announce = std::function<void(const std::string& description)>;

// If `flags` declare the operation batch-invariant, runs one of the call's tokens alone.
std::string batch_dependence(const Call& whole, const Target& target, uint64_t flags);
std::string batch_dependence(const CallOf<moer_experts_args>& whole, const Target& target,
                             uint64_t flags);
template <class Args>
std::string batch_dependence(const CallOf<Args>& /*whole*/, const Target& /*target*/,
                             uint64_t /*flags*/) {
  return {};
}

// These two try each operation that options.uses allows. `options` must have the target's routing.

// Several threads call the target at once, each with a case of its own.
std::string fault_in_sharing(uint64_t seed, CaseOptions options, const Target& target,
                             const Announce& announce);

// More rows than 16 bits count, which is the limit of some axes of a GPU's grid.
std::string fault_in_long_batches(uint64_t seed, CaseOptions options, const Target& target,
                                  const Announce& announce);

}  // namespace moe_router::conformance
