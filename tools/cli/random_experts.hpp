// A layer of seeded experts in a router's memory, for `bench --experts`.
#pragma once

#include <algorithm>
#include <deque>

#include "command.hpp"
#include "moe_router/kit/experts_tables.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

struct ExpertsOptions {
  int64_t intermediate_size = 0;  // 0 for no experts
  const kit::WeightFormat* format =
      &*std::ranges::find(kit::kWeightFormats, MOER_BF16, &kit::WeightFormat::dtype);

  void add_to(Options& options);
};

// Gated experts with silu, one for each id that the router gives. The router must outlive them.
class RandomExperts {
 public:
  // `largest` is a call of route, with hidden states and the most tokens that run will get.
  RandomExperts(const Router& router, const ExpertsOptions& options,
                const moer_route_args& largest);
  RandomExperts(const RandomExperts&) = delete;
  RandomExperts& operator=(const RandomExperts&) = delete;

  // On the hidden states, ids and weights of a call that has been routed.
  void run(const moer_route_args& routed);
  [[nodiscard]] uint64_t workspace_size(const moer_route_args& routed);

 private:
  moer_projection add_projection(const kit::WeightFormat& format, int64_t outputs, int64_t inputs);
  void take_tokens(const moer_route_args& routed);

  const Router& router_;
  std::deque<DeviceBuffer> memory_;
  moer_projection gate_, up_, down_;
  moer_tensor output_;
  moer_experts_args args_ = sized<moer_experts_args>();
};

}  // namespace moe_router::cli
