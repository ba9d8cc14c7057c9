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
  static constexpr kit::Served kServes = simt::kSelectServes | cuda::Gate::kServes;
  using Gate = cuda::Gate;

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    find_gpu(device);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses /*uses*/)
      : selector_(std::type_identity<Queue>{}, routing),
        gpu_(find_gpu(device)),
        isa_("sm_" + std::to_string(gpu_.architecture)),
        context_(gpu_) {
    const Context::Scope scope(context_);
    const bool serial = device.flag(kSerialLaunch);
    programmatic_ = allows_programmatic_launch(gpu_) && !serial;
    const Queue queue = queue_for(nullptr);
    selector_.load(queue);
    queue.load<simt::Repack>();
  }

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), isa_.c_str(), gpu_.name.c_str(), 0};
  }

  [[nodiscard]] static kit::WorkspaceNeed workspace(const moer_workspace_args& args) {
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    return gate != nullptr ? gate->workspace(args.max_tokens) : kit::WorkspaceNeed{};
  }

  void route(const moer_route_args& args) const {
    const Queue queue = queue_for(args.stream);
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    const Context::Scope scope(context_);
    selector_.route(queue, args, gate != nullptr ? gate->rows_per_job() : INT64_MAX,
                    [&](simt::SelectJob& job) { gate->project(queue, args, job); });
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    const Context::Scope scope(context_);
    return std::make_unique<Gate>(context_, queue_for(args.stream), args);
  }

  void refresh_gate(const Gate& gate, const moer_gate_args& args) const {
    const Context::Scope scope(context_);
    gate.refresh(queue_for(args.stream), args);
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
  [[nodiscard]] Queue queue_for(const moer_stream* stream) const {
    return {stream_of(stream), programmatic_};
  }

  simt::Selector selector_;
  Gpu gpu_;
  std::string isa_;
  Context context_;
  bool programmatic_ = false;
};

}  // namespace
}  // namespace moe_router::cuda

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cuda::Backend>();
}
