// Takes the place of the .cu files, and checks each launch's geometry.
#include "plugins/cuda/kernels.hpp"

#include "cuda/gpu_check/empty_kernel.hpp"
#include "device.hpp"
#include "gpu/stand_in.hpp"

namespace moe_router::test::simulated {
namespace {

struct Kernel {
  std::atomic<bool> loaded[3];  // on each device
};

Kernel route_kernels[3];  // by simt::Kind
Kernel repack;
Kernel empty{{true, true, true}};

cudaError_t launch_route(const cudaLaunchConfig_t& config, const simt::Job& job, simt::Kind kind) {
  const dim3 block = config.blockDim;
  const bool covers_rows = config.gridDim.x == simt::divide_up(job.rows, block.y);
  const size_t scratch = sizeof(uint32_t) * block.y * job.plan.scratch_words;
  if (!covers_rows || block.x != cuda::kWarpWidth || block.y > simt::kMaxWarpsPerBlock ||
      config.dynamicSmemBytes < scratch || config.dynamicSmemBytes > 48 << 10 ||
      job.plan.scratch_words * sizeof(uint32_t) % simt::kScratchAlignment != 0) {
    return cudaErrorInvalidConfiguration;
  }
  return enqueue(config.stream, [=] { run_on_stand_in(cuda::kWarpWidth, job, kind); });
}

cudaError_t launch_repack(const cudaLaunchConfig_t& config, const simt::Repack& job) {
  const dim3 grid = config.gridDim;
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535) return cudaErrorInvalidConfiguration;
  const int64_t columns = int64_t{grid.x} * config.blockDim.x * cuda::kRepackColumnsPerThread;
  return enqueue(config.stream, [=] {
    for (int64_t row = 0; row < grid.y; ++row) {
      for (int64_t column = 0; column < std::min(columns, job.to.stride); ++column) {
        job.copy(row, column);
      }
    }
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  if (current_device() < 0) return cudaErrorDeviceUninitialized;
  static_cast<Kernel*>(const_cast<void*>(kernel))->loaded[current_device()] = true;
  attributes->ptxVersion = current_device() == 0 ? 90 : 80;
  return cudaSuccess;
}

// Stricter than CUDA, which would load a kernel at its first launch.
extern "C" cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* handle,
                                           void** arguments) {
  const auto* kernel = static_cast<const Kernel*>(handle);
  if (current_device() < 0 || !kernel->loaded[current_device()])
    return cudaErrorInvalidDeviceFunction;
  ++counts().launches;
  if (config->numAttrs != 0) ++counts().programmatic_launches;
  if (kernel == &empty) return enqueue(config->stream, [] {});
  if (kernel == &repack) return launch_repack(*config, *static_cast<simt::Repack*>(arguments[0]));
  return launch_route(*config, *static_cast<simt::Job*>(arguments[0]),
                      static_cast<simt::Kind>(kernel - route_kernels));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace moe_router::test::simulated

namespace moe_router {

const void* cuda::route_kernel(const simt::Plan& /*plan*/, simt::Kind kind) {
  return &test::simulated::route_kernels[static_cast<int>(kind)];
}
const void* cuda::repack_kernel() { return &test::simulated::repack; }
const void* test::empty_kernel() { return &test::simulated::empty; }

}  // namespace moe_router
