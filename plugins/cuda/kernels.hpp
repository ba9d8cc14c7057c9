// The plugin's kernels, as handles for cudaLaunchKernelExC.
#pragma once

namespace moe_router::cuda {

constexpr int kWarpWidth = 32;

// By its index in simt::AllKernels. A block is kWarpWidth threads in x, and its warps in y.
const void* kernel_handle(int index);

// A simt::ArithmeticSamples on the device. Freeing one from cudaMalloc would wait for every stream.
const void* samples_symbol();

}  // namespace moe_router::cuda
