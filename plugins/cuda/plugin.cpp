// The cuda backend.
#include <atomic>
#include <mutex>

#include "gate.hpp"
#include "gpu/operations.hpp"

namespace moe_router::cuda {
namespace {

constexpr std::string_view kSerialLaunch = "serial_launch";

Gpu find_gpu(const kit::Device& device) {
  device.allow_only({kSerialLaunch});
  return Gpu(device);
}

// Throws unless the device of the current context computes the host's bits. It waits only for a
// stream of its own.
void require_exact_arithmetic(const Gpu& gpu) {
  constexpr const char* kDoing = "checking the device's arithmetic";
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), kDoing);
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  void* memory = nullptr;
  check(cudaGetSymbolAddress(&memory, samples_symbol()), kDoing);

  const Queue queue(stream, false);
  queue.load<simt::SampleArithmetic>();
  simt::require_exact_arithmetic(queue, gpu.name, memory, [&](simt::ArithmeticSamples& samples) {
    check(cudaMemcpyAsync(samples.data(), memory, sizeof(samples), cudaMemcpyDeviceToHost, stream),
          kDoing);
    check(cudaStreamSynchronize(stream), kDoing);
  });
}

class Backend : public simt::Operations<Backend> {
 public:
  static constexpr const char* kName = "cuda";
  static constexpr const char* kDevice = "cuda";
  using Gate = cuda::Gate;

  static moer_uses probe(const kit::Device& device, bool /*automatic*/) {
    find_gpu(device);
    return kServes.uses;
  }

  Backend(const kit::Device& device, const moer_routing& routing, moer_uses uses)
      : Operations(simt::Selector(std::type_identity<Queue>{}, routing)),
        gpu_(find_gpu(device)),
        isa_("sm_" + std::to_string(gpu_.architecture)),
        context_(gpu_),
        exact_gate_(device.exact_gate()) {
    const Context::Scope scope(context_);
    const RelaxedCapture relaxed;
    const bool serial = device.flag(kSerialLaunch);
    programmatic_ = allows_programmatic_launch(gpu_) && !serial;
    load_kernels(Queue(nullptr, programmatic_), uses);
    require_exact_arithmetic(gpu_);
    if (device.uses_named() && (uses & simt::kGateServes.uses) != 0) open_blas();
  }

  // Closing cuBLASLt waits for the current device, and would start a context where there is none.
  ~Backend() {
    if (own_blas_) context_.release([&] { own_blas_.reset(); });
  }

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), isa_.c_str(), gpu_.name.c_str(),
            exact_gate_ ? MOER_INFO_BATCH_INVARIANT_GATE : 0};
  }

  template <class Submit>
  void on_queue(const moer_stream* stream, const char* /*doing*/, Submit submit) const {
    const Queue queue(stream_of(stream), programmatic_);
    const Context::Scope scope(context_);
    submit(queue);
  }

  [[nodiscard]] Gemm gemm_for(const Gate* gate, const simt::Matrix& weight) const {
    // A gate that was prepared while no cuBLASLt could be loaded has no algorithms.
    const bool ready = gate == nullptr || !gate->algorithms.empty();
    return {weight, exact_gate_, ready ? blas_.load(std::memory_order_acquire) : nullptr, gate};
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    std::unique_ptr<Gate> gate = Operations::prepare_gate(args);
    on_queue(args.stream, "preparing a gate", [&](const Queue& queue) {
      const Blas* blas = open_blas();
      if (blas == nullptr) return;
      Gemm(gate->weight(), exact_gate_, blas, gate.get()).warm_up(context_, queue, *gate);
    });
    return gate;
  }

  [[nodiscard]] std::shared_ptr<void> buffer(uint64_t size) const { return context_.buffer(size); }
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
  // Null with exact_gate, or where cuBLASLt can't be loaded.
  const Blas* open_blas() const {
    const std::lock_guard lock(opening_);
    if (!exact_gate_ && !own_blas_) own_blas_ = Blas::open();
    blas_.store(own_blas_.get(), std::memory_order_release);
    return own_blas_.get();
  }

  Gpu gpu_;
  std::string isa_;
  Context context_;
  bool exact_gate_;
  bool programmatic_ = false;
  mutable std::mutex opening_;
  mutable std::unique_ptr<Blas> own_blas_;
  mutable std::atomic<const Blas*> blas_;  // the same, for calls, which take no lock
};

}  // namespace
}  // namespace moe_router::cuda

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::cuda::Backend>();
}
