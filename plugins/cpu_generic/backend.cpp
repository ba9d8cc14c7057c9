// The backend for any CPU.
#include "moe_router/kit/backend.hpp"

#include "simd/selector.hpp"

namespace moe_router::cpu_generic {
namespace {

class Backend {
 public:
  static constexpr const char* kName = "cpu_generic";
  static constexpr const char* kDevice = "cpu";

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    isa_for(device);
    return kit::kAllUses & ~(MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT);
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : routing_(routing), isa_(isa_for(device)), selector_(routing, isa_) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), simd::name_of(isa_), nullptr, MOER_INFO_HOST_MEMORY};
  }

  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& args) const {
    return selector_.workspace(args.max_tokens, args.pool);
  }

  void route(const moer_route_args& args) const {
    selector_.route(kit::batch_of(routing_, args), args.pool, args.workspace);
  }

 private:
  static simd::Isa isa_for(const kit::Device& device) {
    device.allow_only({"max_isa"});
    return simd::choose_isa(device);
  }

  moer_routing routing_;
  simd::Isa isa_;
  simd::Selector selector_;
};

}  // namespace
}  // namespace moe_router::cpu_generic

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cpu_generic::Backend>();
}
