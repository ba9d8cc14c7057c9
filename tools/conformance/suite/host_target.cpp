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
  Target target{.memory = memory_of(router)};
  kit::for_each_operation([&]<class Args>(const Args& blank) {
    target.function_for(blank) = [&router](const Args& args) { router.run(args); };
  });
  const auto asking = [&router](auto function) {
    return [&router, function](auto& args) { detail::call(function, router.get(), &args); };
  };
  target.workspace = asking(moer_router_workspace);
  target.plan_workspace = asking(moer_plan_sizes);
  target.call_workspace = asking(moer_call_workspace);
  target.prepare_gate = [&router](const moer_gate_args& args) -> std::shared_ptr<moer_gate> {
    return detail::make<moer_gate, moer_gate_destroy>(moer_gate_prepare, router.get(), &args);
  };
  target.refresh_gate = [](moer_gate* gate, const moer_gate_args& args) {
    detail::call(moer_gate_refresh, gate, &args);
  };
  target.synchronize = [&router] { router.synchronize(); };
  return target;
}

}  // namespace moe_router::conformance
