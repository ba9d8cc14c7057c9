// The xpu backend. It is one translation unit because SYCL's header is slow to compile.
#include "gpu/operations.hpp"
#include "memory.hpp"
#include "queue.hpp"

namespace moe_router::xpu {
namespace {

// In the caller's context, so that kernels compiled here serve the caller's queues.
sycl::queue own_queue(const kit::Device& wanted) {
  return checked(MOER_UNAVAILABLE, "opening the device", [&] {
    const sycl::device device = find_device(wanted);
    const auto rethrow = [](const sycl::exception_list& failures) {
      for (const std::exception_ptr& failure : failures) std::rethrow_exception(failure);
    };
    const sycl::property::queue::in_order in_order;
    const sycl::queue* callers = queue_of(wanted.stream());
    return callers != nullptr ? sycl::queue(callers->get_context(), device, rethrow, in_order)
                              : sycl::queue(device, rethrow, in_order);
  });
}

// Experts that fit the registers of 16 lanes take those.
int preferred_width(const moer_routing& routing) {
  const simt::Selector narrow(std::type_identity<Queue<16>>{}, routing);
  return narrow.layout().keys_per_lane == simt::kGeneral ? 32 : 16;
}

class Backend : public simt::Operations<Backend> {
 public:
  static constexpr const char* kName = "xpu";
  static constexpr const char* kDevice = "xpu";
  using Gate = simt::PreparedGate;

  static moer_uses probe(const kit::Device& wanted, bool /*automatic*/) {
    checked(MOER_UNAVAILABLE, "looking for a device",
            [&] { return sub_group_size(wanted, find_device(wanted), 16); });
    return kServes.uses;
  }

  Backend(const kit::Device& wanted, const moer_routing& routing, moer_uses uses)
      : Backend(wanted, routing, own_queue(wanted)) {
    checked(MOER_UNAVAILABLE, "compiling the kernels", [&] {
      with_width(queue_, [&](const auto& queue) { load_kernels(queue, uses); });
      require_exact_arithmetic();
    });
    if (sycl::queue* callers = queue_of(wanted.stream())) memory_.watching(*callers, [] {});
  }

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), width_ == 16 ? "simd16" : "simd32", device_name_.c_str(),
            MOER_INFO_BATCH_INVARIANT_GATE};
  }

  template <class Submit>
  void on_queue(const moer_stream* stream, const char* doing, Submit submit) const {
    sycl::queue& queue = queue_for(stream);
    checked(MOER_DEVICE_ERROR, doing,
            [&] { memory_.watching(queue, [&] { with_width(queue, submit); }); });
  }

  [[nodiscard]] std::shared_ptr<void> buffer(uint64_t size) const {
    return {allocate(size), [this](void* memory) { deallocate(memory); }};
  }

  [[nodiscard]] void* allocate(uint64_t size) const {
    return checked(MOER_OUT_OF_MEMORY, "allocating", [&] { return memory_.allocate(size); });
  }

  void deallocate(void* memory) const noexcept { memory_.free(memory); }

  void copy(void* to, const void* from, uint64_t size, moer_copy_direction /*direction*/,
            const moer_stream* stream) const {
    on_queue(stream, "copying", [&](const auto& queue) {
      if (size == 0) return;
      submit(queue.handle(), [&](sycl::handler& handler) { handler.memcpy(to, from, size); });
    });
    synchronize(stream);
  }

  void synchronize(const moer_stream* stream) const {
    checked(MOER_DEVICE_ERROR, "waiting for the queue",
            [&] { queue_for(stream).wait_and_throw(); });
  }

 private:
  Backend(const kit::Device& wanted, const moer_routing& routing, const sycl::queue& queue)
      : Backend(routing, queue,
                sub_group_size(wanted, queue.get_device(), preferred_width(routing))) {}

  Backend(const moer_routing& routing, const sycl::queue& queue, int width)
      : Operations(simt::selector_for<Queue>(width, routing)),
        queue_(queue),
        memory_(queue_),
        width_(width),
        device_name_(name_of(queue_.get_device())) {}

  sycl::queue& queue_for(const moer_stream* stream) const {
    sycl::queue* callers = queue_of(stream);
    if (callers == nullptr) return queue_;
    if (callers->get_device() != queue_.get_device() ||
        callers->get_context() != queue_.get_context()) {
      throw Error(MOER_INVALID_ARGUMENT,
                  "the queue has another device or context than the router was created with");
    }
    return *callers;
  }

  template <class Submit>
  void with_width(sycl::queue& queue, Submit submit) const {
    width_ == 16 ? submit(Queue<16>(queue)) : submit(Queue<32>(queue));
  }

  void require_exact_arithmetic() const {
    const std::shared_ptr<void> memory = buffer(sizeof(simt::ArithmeticSamples));
    with_width(queue_, [&](const auto& queue) {
      simt::require_exact_arithmetic(queue, device_name_, memory.get(), [&](auto& samples) {
        queue_.memcpy(samples.data(), memory.get(), sizeof(samples));
        queue_.wait_and_throw();
      });
    });
  }

  mutable sycl::queue queue_;  // safe to share between threads
  mutable Memory memory_;
  int width_;
  std::string device_name_;
};

}  // namespace
}  // namespace moe_router::xpu

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::xpu::Backend>();
}
