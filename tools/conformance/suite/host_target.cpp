#include "suite/host_target.hpp"

namespace moe_router::conformance {
namespace {

DeviceMemory memory_of(const Router& router) {
  if ((router.backend_info().flags & MOER_INFO_HOST_MEMORY) != 0) return {};
  return {[&](uint64_t size) {
            const auto buffer = std::make_shared<DeviceBuffer>(router, size);
            return std::shared_ptr<void>(buffer, buffer->data());
          },
          [&](void* to, const void* from, uint64_t size, moer_copy_direction direction) {
            detail::call(moer_device_copy, router.get(), to, from, size, direction, nullptr);
          }};
}

}  // namespace

Target host_target(const Router& router) {
  return {
      .route = [&](const moer_route_args& args) { router.route(args); },
      .workspace =
          [&](moer_workspace_args& args) {
            args = router.workspace(args.max_tokens, args.gate, args.pool, args.gate_weight);
          },
      .prepare_gate = [&](const moer_gate_args& args) -> std::shared_ptr<moer_gate> {
        return detail::make<moer_gate, moer_gate_destroy>(moer_gate_prepare, router.get(), &args);
      },
      .refresh_gate =
          [](moer_gate* gate, const moer_gate_args& args) {
            detail::call(moer_gate_refresh, gate, &args);
          },
      .synchronize = [&] { router.synchronize(); },
      .memory = memory_of(router),
      .logits = [&](const moer_logits_args& args) { router.logits(args); },
      .plan_workspace =
          [&](moer_plan_size_args& args) { detail::call(moer_plan_sizes, router.get(), &args); },
      .plan = [&](const moer_plan_args& args) { router.plan(args); },
      .permute = [&](const moer_permute_args& args) { router.permute(args); },
      .combine = [&](const moer_combine_args& args) { router.combine(args); },
  };
}

}  // namespace moe_router::conformance
