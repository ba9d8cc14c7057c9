// The backend for any CPU.
#include "moe_router/kit/backend.hpp"

#include "cpu/dispatch/dispatcher.hpp"
#include "cpu/experts/experts.hpp"
#include "cpu/gate/router.hpp"

namespace moe_router::cpu_generic {
namespace {

class Backend : public cpu_gate::Router,
                public cpu_dispatch::Dispatcher,
                public cpu_experts::Experts {
 public:
  static constexpr const char* kName = "cpu_generic";
  static constexpr const char* kDevice = "cpu";
  static constexpr kit::Served kServes =
      cpu_gate::kServes | simd::kServes | cpu_dispatch::kServes | cpu_experts::kServes;

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    isa_for(device);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : Router(routing, isa_for(device), device.exact_gate(), simd::may_use_dot_products(device)),
        Dispatcher(isa()),
        Experts(isa(), {.dot_products = simd::may_use_dot_products(device)}) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {
        sizeof(moer_backend_info), simd::name_of(isa()), nullptr,
        MOER_INFO_HOST_MEMORY | MOER_INFO_BATCH_INVARIANT_GATE | MOER_INFO_BATCH_INVARIANT_EXPERTS};
  }

 private:
  static simd::Isa isa_for(const kit::Device& device) {
    device.allow_only({"max_isa"});
    return simd::choose_isa(device);
  }
};

}  // namespace
}  // namespace moe_router::cpu_generic

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cpu_generic::Backend>();
}
