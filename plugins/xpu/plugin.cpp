// The xpu backend. It is one translation unit because SYCL's header is slow to compile.
#include "arithmetic.hpp"
#include "gate.hpp"
#include "route.hpp"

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

class Backend {
 public:
  static constexpr const char* kName = "xpu";
  static constexpr const char* kDevice = "xpu";
  using Gate = xpu::Gate;

  static moer_uses probe(const kit::Device& wanted, bool /*automatic*/) {
    checked(MOER_UNAVAILABLE, "looking for a device",
            [&] { return sub_group_size(wanted, find_device(wanted), 16); });
    return kit::kAllUses;
  }

  Backend(const kit::Device& wanted, const moer_routing& routing, moer_uses /*uses*/)
      : queue_(own_queue(wanted)),
        memory_(queue_),
        routing_(routing),
        width_(sub_group_size(wanted, queue_.get_device(), preferred_width(routing))),
        plan_(plan_for(routing, width_)),
        device_name_(name_of(queue_.get_device())) {
    checked(MOER_UNAVAILABLE, "compiling the kernel", [&] {
      simt::Job nothing{};
      nothing.plan = plan_;
      launch(queue_, nothing);
      require_exact_arithmetic(memory_, queue_);
    });
    if (const sycl::queue* callers = queue_of(wanted.stream())) memory_.watch(*callers);
  }

  [[nodiscard]] moer_backend_info describe() const noexcept {
    return {sizeof(moer_backend_info), width_ == 16 ? "simd16" : "simd32", device_name_.c_str(),
            MOER_INFO_BATCH_INVARIANT_GATE};
  }

  [[nodiscard]] static kit::WorkspaceNeed workspace(const moer_workspace_args& args) {
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    return gate != nullptr ? gate->workspace(args.max_tokens) : kit::WorkspaceNeed{};
  }

  void route(const moer_route_args& args) const {
    sycl::queue& queue = queue_for(args.stream);
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    const int64_t max_rows = gate != nullptr ? gate->rows_per_job() : kMaxRowsPerLaunch;
    checked(MOER_DEVICE_ERROR, "routing", [&] {
      simt::for_each_job(plan_, routing_, args, max_rows, [&](simt::Job& job) {
        if (gate != nullptr) gate->project(queue, args, job);
        launch(queue, job);
      });
    });
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    return checked(MOER_DEVICE_ERROR, "preparing a gate", [&] {
      return std::make_unique<Gate>(memory_, queue_, queue_for(args.stream), args);
    });
  }

  void refresh_gate(const Gate& gate, const moer_gate_args& args) const {
    checked(MOER_DEVICE_ERROR, "refreshing a gate",
            [&] { gate.refresh(queue_for(args.stream), args); });
  }

  [[nodiscard]] void* allocate(uint64_t size) const {
    return checked(MOER_OUT_OF_MEMORY, "allocating", [&] { return memory_.allocate(size); });
  }

  void deallocate(void* memory) const noexcept { memory_.free(memory); }

  void copy(void* to, const void* from, uint64_t size, moer_copy_direction /*direction*/,
            const moer_stream* stream) const {
    checked(MOER_DEVICE_ERROR, "copying", [&] {
      if (size == 0) return;
      submit(queue_for(stream), [&](sycl::handler& handler) { handler.memcpy(to, from, size); });
    });
    synchronize(stream);
  }

  void synchronize(const moer_stream* stream) const {
    checked(MOER_DEVICE_ERROR, "waiting for the queue",
            [&] { queue_for(stream).wait_and_throw(); });
  }

 private:
  sycl::queue& queue_for(const moer_stream* stream) const {
    sycl::queue* callers = queue_of(stream);
    if (callers == nullptr) return queue_;
    if (callers->get_device() != queue_.get_device() ||
        callers->get_context() != queue_.get_context()) {
      throw Error(MOER_INVALID_ARGUMENT,
                  "the queue has another device or context than the router was created with");
    }
    memory_.watch(*callers);
    return *callers;
  }

  void launch(sycl::queue& queue, const simt::Job& job) const {
    (width_ == 16 ? launch_route<16> : launch_route<32>)(queue, job);
  }

  mutable sycl::queue queue_;  // safe to share between threads
  mutable Memory memory_;
  moer_routing routing_;
  int width_;
  simt::Plan plan_;
  std::string device_name_;
};

}  // namespace
}  // namespace moe_router::xpu

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::xpu::Backend>();
}
