#include "outputs.hpp"

#include <algorithm>
#include <string>

#include "moe_router/kit/error.hpp"

namespace moe_router::python {
namespace {

using Args = moer_route_args;

int64_t slots(const moer_routing& routing) {
  return routing.top_k + routing.num_fused_shared_experts;
}

Output extra(const moer_routing& routing, std::string_view name) {
  if (name == "logical_ids") return {&Args::logical_ids, MOER_I32, routing.top_k, true};
  if (name == "packed") return {&Args::packed, MOER_I32, slots(routing), true};
  if (name == "logits") return {&Args::logits_out, MOER_F32, routing.num_experts, true};
  if (name == "expert_load") {
    return {&Args::expert_load, MOER_I32, routing.num_physical_experts, false};
  }
  throw Error(MOER_INVALID_ARGUMENT, "emit names '" + std::string(name) +
                                         "', wanted logical_ids, packed, expert_load or logits");
}

}  // namespace

Outputs::Outputs(const moer_routing& routing, std::string_view emit, bool i64_ids) {
  outputs_[count_++] = {&Args::weights, MOER_F32, slots(routing), true};
  outputs_[count_++] = {&Args::ids, i64_ids ? MOER_I64 : MOER_I32, slots(routing), true};
  while (!emit.empty()) {
    const std::string_view name = emit.substr(0, emit.find(','));
    emit.remove_prefix(std::min(emit.size(), name.size() + 1));
    const Output output = extra(routing, name);
    const auto earlier = list();
    if (std::any_of(earlier.begin(), earlier.end(),
                    [&](const Output& other) { return other.slot == output.slot; })) {
      throw Error(MOER_INVALID_ARGUMENT, "emit names '" + std::string(name) + "' twice");
    }
    outputs_[count_++] = output;
  }
}

}  // namespace moe_router::python
