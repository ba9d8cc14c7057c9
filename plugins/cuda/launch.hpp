// Launches the kernels. All of it needs the router's context to be current.
#pragma once

#include "context.hpp"
#include "kernels.hpp"

namespace moe_router::cuda {

// The most blocks in a grid's x, each with a row or more.
constexpr int64_t kMaxRowsPerLaunch = INT32_MAX;

class RouteLauncher {
 public:
  // Loads every kernel that the router's calls can need: CUDA would wait for the first launch.
  RouteLauncher(const Gpu& gpu, const Context& context, const simt::Plan& plan,
                const moer_routing& routing, bool programmatic);

  void operator()(simt::Job job, cudaStream_t stream) const;

 private:
  bool programmatic_;
};

void launch_repack(simt::Repack job, cudaStream_t stream);

}  // namespace moe_router::cuda
