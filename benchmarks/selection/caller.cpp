#include "caller.hpp"

namespace moe_router::bench {
namespace {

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

}  // namespace

Caller::Caller(const std::filesystem::path& config, const Inputs& inputs, int64_t tokens,
               Setup setup)
    : inputs_(inputs),
      rotation_(tokens),
      router_(config_for(config, setup)),
      workspace_(router_, router_.workspace(tokens).size) {
  const moer_routing& routing = router_.routing();
  const int columns = routing.top_k + routing.num_fused_shared_experts;
  ids_.resize(tokens * columns);
  weights_.resize(tokens * columns);
  args_.logits = &(logits_ = matrix(nullptr, inputs.dtype, tokens, routing.num_experts));
  args_.ids = &(ids_tensor_ = matrix(ids_.data(), MOER_I32, tokens, columns));
  args_.weights = &(weights_tensor_ = matrix(weights_.data(), MOER_F32, tokens, columns));
  if (!inputs.bias.empty()) {
    args_.correction_bias = &(bias_ = vector(inputs.bias.data(), MOER_F32, routing.num_experts));
  }
  args_.workspace = workspace_.data();
  args_.workspace_size = workspace_.size();
  if (setup.serving) add_serving_tensors(tokens);
}

void Caller::add_serving_tensors(int64_t tokens) {
  const int experts = router_.routing().num_experts;
  const int physical = router_.routing().num_physical_experts;
  for (int expert = 0, spare = experts; expert < experts; ++expert) {
    const bool copied = expert % kExpertsPerReplica == 0 && spare < physical;
    placement_.insert(placement_.end(), {expert, copied ? spare++ : -1});
    replica_count_.push_back(copied ? 2 : 1);
  }
  load_.resize(physical);
  mask_.resize(tokens);  // no row is padding, since such rows cost less
  args_.logical_to_physical =
      &(placement_tensor_ = matrix(placement_.data(), MOER_I32, experts, 2));
  args_.replica_count = &(replica_count_tensor_ = vector(replica_count_.data(), MOER_I32, experts));
  args_.expert_load = &(load_tensor_ = vector(load_.data(), MOER_I32, physical));
  args_.padding_mask = &(mask_tensor_ = vector(mask_.data(), MOER_BOOL, tokens));
}

}  // namespace moe_router::bench
