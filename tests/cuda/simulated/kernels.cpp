// Takes the place of the .cu files: a launch runs the kernel's source on the stand-in.
#include "cuda/kernels.hpp"

#include <vector>

#include "cuda/gpu_check/empty_kernel.hpp"
#include "device.hpp"
#include "gpu/stand_in.hpp"

namespace moe_router::test::simulated {
namespace {

struct Kernel {
  std::atomic<bool> loaded[3];  // on each device
};

Kernel kernels[simt::AllKernels::kSize];
Kernel empty{{true, true, true}};

// A launch copies its argument.
std::vector<char> copy_of_job(int kernel, const void* job) {
  std::vector<size_t> sizes;
  simt::AllKernels::each([&]<class Each>(Each) { sizes.push_back(sizeof(typename Each::Job)); });
  return {static_cast<const char*>(job), static_cast<const char*>(job) + sizes.at(kernel)};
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

  if (config->blockDim.x != cuda::kWarpWidth) return cudaErrorInvalidConfiguration;
  const auto index = static_cast<int>(kernel - kernels);
  const simt::Grid grid{config->gridDim.x,
                        static_cast<int>(config->blockDim.x * config->blockDim.y),
                        static_cast<int>(config->dynamicSmemBytes / sizeof(uint32_t))};
  return enqueue(config->stream, [=, job = copy_of_job(index, arguments[0])] {
    run_on_stand_in(cuda::kWarpWidth, index, grid, job.data());
    if (faults().rounds_badly) static_cast<uint32_t*>(device_samples())[1000] ^= 1U;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace moe_router::test::simulated

namespace moe_router {

const void* cuda::kernel_handle(int index) { return &test::simulated::kernels[index]; }
const void* cuda::samples_symbol() { return test::simulated::device_samples(); }
const void* test::empty_kernel() { return &test::simulated::empty; }

}  // namespace moe_router
