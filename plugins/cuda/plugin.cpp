// The cuda backend.
#include "gate.hpp"

namespace moe_router::cuda {
namespace {

constexpr std::string_view kSerialLaunch = "serial_launch";

Gpu find_gpu(const kit::Device& device) {
  device.allow_only({kSerialLaunch});
  return Gpu(device);
}

class Backend {
 public:
  static constexpr const char* kName = "cuda";
  static constexpr const char* kDevice = "cuda";
  using Gate = cuda::Gate;

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    find_gpu(device);
    return kit::kAllUses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : routing_(routing),
        plan_(simt::plan_for(routing, kWarpWidth)),
        gpu_(find_gpu(device)),
        isa_("sm_" + std::to_string(gpu_.architecture)),
        context_(gpu_),
        launch_(gpu_, context_, plan_, routing, !device.flag(kSerialLaunch)) {}

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), isa_.c_str(), gpu_.name.c_str(), 0};
  }

  [[nodiscard]] static kit::WorkspaceNeed workspace(const moer_workspace_args& args) {
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    return gate != nullptr ? gate->workspace(args.max_tokens) : kit::WorkspaceNeed{};
  }

  void route(const moer_route_args& args) const {
    cudaStream_t stream = stream_of(args.stream);
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    const Context::Scope scope(context_);
    const int64_t max_rows = gate != nullptr ? gate->rows_per_job() : kMaxRowsPerLaunch;
    simt::for_each_job(plan_, routing_, args, max_rows, [&](simt::Job& job) {
      if (gate != nullptr) gate->project(args, job, stream);
      launch_(job, stream);
    });
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    const Context::Scope scope(context_);
    return std::make_unique<Gate>(context_, args);
  }

  void refresh_gate(const Gate& gate, const moer_gate_args& args) const {
    const Context::Scope scope(context_);
    gate.refresh(args);
  }

  [[nodiscard]] void* allocate(uint64_t size) const { return context_.allocate(size); }
  void deallocate(void* memory) const noexcept { context_.deallocate(memory); }

  void copy(void* to, const void* from, uint64_t size, moer_copy_direction direction,
            const moer_stream* stream) const {
    const Context::Scope scope(context_);
    const cudaMemcpyKind kind =
        direction == MOER_COPY_TO_DEVICE ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    if (size != 0) check(cudaMemcpyAsync(to, from, size, kind, stream_of(stream)), "copying");
    synchronize(stream);
  }

  void synchronize(const moer_stream* stream) const {
    const Context::Scope scope(context_);
    check(cudaStreamSynchronize(stream_of(stream)), "waiting for the stream");
  }

 private:
  moer_routing routing_;
  simt::Plan plan_;
  Gpu gpu_;
  std::string isa_;
  Context context_;
  RouteLauncher launch_;
};

}  // namespace
}  // namespace moe_router::cuda

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cuda::Backend>();
}
