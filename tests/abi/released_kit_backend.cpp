// A third party's backend as the kit of ABI 1.0 described it, rebuilt on today's headers. It claims
// every bit, and has members whose names have since been given a meaning.
#include "moe_router/kit/backend.hpp"
#include "moe_router/kit/batch.hpp"

namespace {

namespace kit = moe_router::kit;

class Backend {
 public:
  static constexpr const char* kName = "kit";
  static constexpr const char* kDevice = "cpu";
  static constexpr moer_uses kServes = ~moer_uses{0};

  static moer_uses probe(const kit::Device& /*device*/, bool /*automatic*/) { return kServes; }

  Backend(const kit::Device& /*device*/, const moer_routing& routing, moer_uses /*uses*/)
      : routing_(routing) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), "scalar", nullptr, MOER_INFO_HOST_MEMORY};
  }
  [[nodiscard]] kit::WorkspaceNeed workspace(const moer_workspace_args& /*args*/) const {
    return {};
  }

  // Every token takes the first k experts.
  void route(const moer_route_args& args) const {
    const kit::Batch batch = plan(args);
    for (int64_t row = 0; row < batch.tokens; ++row) {
      for (int slot = 0; slot < routing_.top_k; ++slot) batch.store(row, slot, slot, 1.0F);
    }
  }

  [[nodiscard]] kit::Batch plan(const moer_route_args& args) const {
    return kit::batch_of(routing_, args);
  }

 private:
  moer_routing routing_;
};

}  // namespace

const moer_plugin* moer_get_plugin() { return kit::plugin_table<Backend>(); }
