// From a call's arguments to the flat value that a kernel takes.
#pragma once

#include "moe_router/kit/contract.hpp"

namespace moe_router::kit {

// Sets each view of `flat`.
template <class Args>
inline MOER_ROW_VISITOR void set_views(typename FlatOf<Args>::Type& flat, const Args& args) {
  all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    if constexpr (decltype(at)::kRow.view != nullptr) {
      flat.*at.kRow.view = view_of(args.*at.kRow.member);
    }
    return true;
  });
}

// With a gate, `logits` is left for the backend to point at what it computes.
inline Batch batch_of(const moer_routing& routing, const moer_route_args& args) {
  Batch batch;
  batch.routing = routing;
  batch.tokens = args.weights->shape[0];
  batch.vocabulary = args.token_to_experts != nullptr ? args.token_to_experts->shape[0] : 0;
  batch.max_replicas = args.logical_to_physical != nullptr ? args.logical_to_physical->shape[1] : 0;
  set_views(batch, args);
  return batch;
}

}  // namespace moe_router::kit
