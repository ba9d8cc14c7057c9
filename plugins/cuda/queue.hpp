// Launches kernels on a stream. All of it needs the router's context to be current.
#pragma once

#include "context.hpp"
#include "gpu/kernels.hpp"
#include "kernels.hpp"

namespace moe_router::cuda {

// Whether a kernel can be scheduled while the one before it ends. Throws if no kernel loads.
bool allows_programmatic_launch(const Gpu& gpu);

// A simt::QueueLike.
class Queue {
 public:
  static constexpr int kWidth = kWarpWidth;
  static constexpr int64_t kMaxBlocks = simt::kPortableMaxBlocks;
  using SelectKernels = simt::AllSelectKernels;

  Queue(cudaStream_t stream, bool programmatic) : stream_(stream), programmatic_(programmatic) {}

  [[nodiscard]] cudaStream_t stream() const { return stream_; }

  template <class Kernel>
  void load() const {
    load(simt::AllKernels::index_of<Kernel>());
  }

  template <class Kernel>
  void launch(const simt::Grid& grid, typename Kernel::Job job) const {
    launch(simt::AllKernels::index_of<Kernel>(), grid, &job);
  }

 private:
  static void load(int kernel);
  void launch(int kernel, const simt::Grid& grid, void* job) const;

  cudaStream_t stream_;
  bool programmatic_;
};

}  // namespace moe_router::cuda
