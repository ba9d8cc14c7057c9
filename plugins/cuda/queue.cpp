#include "queue.hpp"

namespace moe_router::cuda {

bool allows_programmatic_launch(const Gpu& gpu) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel_handle(0));
  if (status != cudaSuccess) {
    throw Error(MOER_UNAVAILABLE, "the kernels do not load on " + gpu.name + " (sm_" +
                                      std::to_string(gpu.architecture) +
                                      "): " + cudaGetErrorString(status));
  }
  // Only code for sm_90 waits for the kernel before it, and graphs hold such launches from 12.3.
  return attributes.ptxVersion >= 90 && gpu.driver_version >= 12030;
}

// Asking for a kernel's attributes makes CUDA load it.
void Queue::load(int kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel_handle(kernel)), "loading a kernel");
}

void Queue::launch(int kernel, const simt::Grid& grid, void* job) const {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(kWidth, grid.threads / kWidth),
                                  .dynamicSmemBytes = sizeof(uint32_t) * grid.shared_words,
                                  .stream = stream_,
                                  .attrs = &early,
                                  .numAttrs = programmatic_ ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel_handle(kernel), &job), "launching a kernel");
}

}  // namespace moe_router::cuda
