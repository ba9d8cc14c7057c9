#include "caller.hpp"

#include "cases/typical.hpp"

namespace moe_router::bench {
namespace {

using conformance::Case;
using conformance::Tensor;

// As in DeepSeek's own deployment: 32 redundant experts beside 256.
constexpr int kExpertsPerReplica = 8;

void add_serving_tensors(Case& pool) {
  const int experts = pool.routing.num_experts;
  Tensor& placement = pool.in["logical_to_physical"] = Tensor::matrix(MOER_I32, experts, 2);
  Tensor& replicas = pool.in["replica_count"] = Tensor::vector(MOER_I32, experts);
  for (int expert = 0, spare = experts; expert < experts; ++expert) {
    const bool copied =
        expert % kExpertsPerReplica == 0 && spare < pool.routing.num_physical_experts;
    placement.set_integer(expert, 0, expert);
    placement.set_integer(expert, 1, copied ? spare++ : -1);
    replicas.set_integer(expert, 0, copied ? 2 : 1);
  }
  // No row is padding, since such rows cost less.
  Tensor& mask = pool.in["padding_mask"] = Tensor::vector(MOER_BOOL, pool.tokens());
  mask.bytes.assign(mask.bytes.size(), 0);
  conformance::add_output(pool, "expert_load");
}

Case pool_of(const moer_routing& routing, const conformance::Inputs& inputs, const Setup& setup) {
  Case pool{.routing = routing, .in = inputs};
  conformance::add_output(pool, "weights");
  conformance::add_output(pool, "ids");
  if (setup.serving) add_serving_tensors(pool);
  return pool;
}

}  // namespace

Setup Setup::with(const Settings& more) const {
  Setup changed = *this;
  changed.settings.insert(changed.settings.end(), more.begin(), more.end());
  return changed;
}

Config Setup::resolved() const {
  Config loaded(config);
  for (const auto& [key, value] : settings) loaded.set(key, value);
  if (serving) {
    const int experts = loaded.routing().num_experts;
    loaded.set("routing.num_fused_shared_experts", "1");
    loaded.set("routing.num_physical_experts",
               std::to_string(experts + experts / kExpertsPerReplica));
  }
  return loaded;
}

Caller::Caller(const Setup& setup, const conformance::Inputs& inputs)
    : setup_(setup),
      router_(setup.resolved()),
      target_(conformance::host_target(router_)),
      call_(pool_of(router_.routing(), inputs, setup), target_),
      rotation_(call_.args(), setup.tokens) {}

}  // namespace moe_router::bench
