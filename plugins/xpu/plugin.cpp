// The xpu backend. It is one translation unit because SYCL's header is slow to compile.
#include "arithmetic.hpp"
#include "gate.hpp"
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

// Rows that fit the registers of 16 lanes take those.
int preferred_width(const moer_routing& routing) {
  const simt::Selector narrow(std::type_identity<Queue<16>>{}, routing);
  return narrow.layout().keys_per_lane == simt::kGeneral ? 32 : 16;
}

class Backend {
 public:
  static constexpr const char* kName = "xpu";
  static constexpr const char* kDevice = "xpu";
  static constexpr kit::Served kServes = simt::kSelectServes | xpu::Gate::kServes;
  using Gate = xpu::Gate;

  static moer_uses probe(const kit::Device& wanted, bool /*automatic*/) {
    checked(MOER_UNAVAILABLE, "looking for a device",
            [&] { return sub_group_size(wanted, find_device(wanted), 16); });
    return kServes.uses;
  }

  Backend(const kit::Device& wanted, const moer_routing& routing, moer_uses /*uses*/)
      : queue_(own_queue(wanted)),
        memory_(queue_),
        width_(sub_group_size(wanted, queue_.get_device(), preferred_width(routing))),
        selector_(width_ == 16 ? simt::Selector(std::type_identity<Queue<16>>{}, routing)
                               : simt::Selector(std::type_identity<Queue<32>>{}, routing)),
        device_name_(name_of(queue_.get_device())) {
    on_queue(nullptr, MOER_UNAVAILABLE, "compiling the kernels", [&](const auto& queue) {
      selector_.load(queue);
      require_exact_arithmetic(memory_, queue_);
    });
    if (sycl::queue* callers = queue_of(wanted.stream())) memory_.watching(*callers, [] {});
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
    const Gate* gate = kit::gate_of<Gate>(args.gate);
    on_queue(args.stream, MOER_DEVICE_ERROR, "routing", [&](const auto& queue) {
      selector_.route(queue, args, gate != nullptr ? gate->rows_per_job() : INT64_MAX,
                      [&](simt::SelectJob& job) { gate->project(queue.handle(), args, job); });
    });
  }

  [[nodiscard]] std::unique_ptr<Gate> prepare_gate(const moer_gate_args& args) const {
    auto gate = checked(MOER_DEVICE_ERROR, "preparing a gate",
                        [&] { return std::make_unique<Gate>(memory_, queue_, args); });
    refresh_gate(*gate, args);
    return gate;
  }

  void refresh_gate(const Gate& gate, const moer_gate_args& args) const {
    on_queue(args.stream, MOER_DEVICE_ERROR, "copying a gate",
             [&](const auto& queue) { gate.refresh(queue, args); });
  }

  [[nodiscard]] void* allocate(uint64_t size) const {
    return checked(MOER_OUT_OF_MEMORY, "allocating", [&] { return memory_.allocate(size); });
  }

  void deallocate(void* memory) const noexcept { memory_.free(memory); }

  void copy(void* to, const void* from, uint64_t size, moer_copy_direction /*direction*/,
            const moer_stream* stream) const {
    on_queue(stream, MOER_DEVICE_ERROR, "copying", [&](const auto& queue) {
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

  // Calls submit(Queue<width>), and gives what SYCL throws this status.
  template <class Submit>
  void on_queue(const moer_stream* stream, moer_status status, const char* doing,
                Submit submit) const {
    sycl::queue& queue = queue_for(stream);
    checked(status, doing, [&] {
      memory_.watching(queue,
                       [&] { width_ == 16 ? submit(Queue<16>(queue)) : submit(Queue<32>(queue)); });
    });
  }

  mutable sycl::queue queue_;  // safe to share between threads
  mutable Memory memory_;
  int width_;
  simt::Selector selector_;
  std::string device_name_;
};

}  // namespace
}  // namespace moe_router::xpu

const moer_plugin* moer_get_plugin() {
  return moe_router::kit::plugin_table<moe_router::xpu::Backend>();
}
