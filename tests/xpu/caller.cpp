#include "caller.hpp"

#include <future>
#include <sycl/sycl.hpp>

namespace moe_router::test {

struct CallersQueue::State {
  sycl::queue queue;
};

CallersQueue::CallersQueue(bool in_order) {
  const sycl::device device;
  const sycl::property_list properties =
      in_order ? sycl::property_list{sycl::property::queue::in_order()} : sycl::property_list{};
  state_ = std::make_unique<State>(State{{sycl::context(device), device, properties}});
  stream_ = {sizeof(stream_), MOER_STREAM_SYCL, __LIBSYCL_MAJOR_VERSION, &state_->queue};
}

CallersQueue::CallersQueue(const CallersQueue* first) : stream_(first->stream_) {
  const sycl::queue& other = first->state_->queue;
  state_ = std::make_unique<State>(
      State{{other.get_context(), other.get_device(), sycl::property::queue::in_order()}});
  stream_.handle = &state_->queue;
}

CallersQueue::~CallersQueue() = default;

bool CallersQueue::runs_without_waiting(const std::function<void()>& submit) {
  std::promise<void> submitted;
  bool in_time = false;
  state_->queue.submit([&](sycl::handler& handler) {
    handler.host_task([&in_time, done = submitted.get_future().share()] {
      in_time = done.wait_for(std::chrono::seconds(20)) == std::future_status::ready;
    });
  });
  submit();
  submitted.set_value();
  state_->queue.wait_and_throw();
  return in_time;
}

std::function<void()> CallersQueue::record(const std::function<void()>& submit) {
  sycl::queue& queue = state_->queue;
  sycl::ext::oneapi::experimental::command_graph graph(queue.get_context(), queue.get_device());
  graph.begin_recording(queue);
  submit();
  graph.end_recording();
  return [&queue, executable = graph.finalize()]() mutable { queue.ext_oneapi_graph(executable); };
}

}  // namespace moe_router::test
