// What an engine does with CUDA: a stream of its own, graphs, and timing.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <stdexcept>

#include "driver/timing.hpp"
#include "moe_router/types.h"

namespace moe_router::test {

inline void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Graph {
  std::function<void()> replay;
  size_t nodes;
};

// On the current device. It does not wait for the default stream, so work put there by mistake
// shows.
class Stream {
 public:
  Stream() {
    require(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking));
    stream_ = {sizeof(stream_), MOER_STREAM_CUDA, 0, handle_};
  }
  ~Stream() { cudaStreamDestroy(handle_); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  [[nodiscard]] cudaStream_t handle() const { return handle_; }
  [[nodiscard]] const moer_stream* get() const { return &stream_; }

  // In the strictest mode, where any allocation or wait spoils the capture.
  [[nodiscard]] Graph capture(const std::function<void()>& submit) const {
    cudaGraph_t graph = nullptr;
    require(cudaStreamBeginCapture(handle_, cudaStreamCaptureModeGlobal));
    try {
      submit();
    } catch (...) {
      if (cudaStreamEndCapture(handle_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    require(cudaStreamEndCapture(handle_, &graph));
    const std::shared_ptr<CUgraph_st> captured(graph, cudaGraphDestroy);
    size_t nodes = 0;
    require(cudaGraphGetNodes(graph, nullptr, &nodes));
    cudaGraphExec_t made = nullptr;
    require(cudaGraphInstantiate(&made, graph, 0));
    const std::shared_ptr<CUgraphExec_st> executable(made, cudaGraphExecDestroy);
    return {[executable, stream = handle_] { require(cudaGraphLaunch(executable.get(), stream)); },
            nodes};
  }

  // Each of the contender's calls replays a graph of `calls` of these.
  [[nodiscard]] conformance::Contender replaying(const std::function<void()>& call,
                                                 int calls) const {
    const Graph graph = capture([&] {
      for (int i = 0; i < calls; ++i) call();
    });
    return [graph, stream = handle_](int64_t replays) {
      for (int64_t i = 0; i < replays; ++i) graph.replay();
      require(cudaStreamSynchronize(stream));
    };
  }

 private:
  cudaStream_t handle_ = nullptr;
  moer_stream stream_{};
};

}  // namespace moe_router::test
