#include "caller.hpp"

#include "cases/typical.hpp"

namespace moe_router::bench {
namespace {

using conformance::Case;
using conformance::Tensor;

// As in DeepSeek's own deployment: 32 redundant experts beside 256.
constexpr int kExpertsPerReplica = 8;

Config config_for(const std::filesystem::path& path, Setup setup) {
  Config config(path);
  config.set("backend", "cpu_generic").set("threads", std::to_string(setup.threads));
  if (setup.serving) {
    const int experts = config.routing().num_experts;
    config.set("routing.num_fused_shared_experts", "1");
    config.set("routing.num_physical_experts",
               std::to_string(experts + experts / kExpertsPerReplica));
  }
  return config;
}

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

Case pool_of(const moer_routing& routing, const conformance::Inputs& inputs, Setup setup) {
  Case pool{.routing = routing, .in = inputs};
  conformance::add_output(pool, "weights");
  conformance::add_output(pool, "ids");
  if (setup.serving) add_serving_tensors(pool);
  return pool;
}

}  // namespace

Caller::Caller(const std::filesystem::path& config, const conformance::Inputs& inputs,
               int64_t tokens, Setup setup)
    : router_(config_for(config, setup)),
      target_(conformance::host_target(router_)),
      call_(pool_of(router_.routing(), inputs, setup), target_),
      rotation_(call_.args(), tokens) {}

}  // namespace moe_router::bench
