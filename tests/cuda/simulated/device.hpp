// A simulated CUDA driver, runtime and cuBLASLt, on which the plugin's host code runs where there
// is no GPU. Kernels run on the stand-in warp. It refuses what CUDA's documents forbid, and shows
// nothing about real hardware.
//
// Its devices are an sm_90, an sm_80 and an sm_75, with one context each.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>

namespace moe_router::test::simulated {

// What has been asked of it so far.
struct Counts {
  std::atomic<int> launches, programmatic_launches, gemms, algorithm_searches;
  std::atomic<int> allocations, frees, waits;
  std::atomic<int> blas_handles;  // that are open
};
Counts& counts();

// Ways to make it misbehave.
struct Faults {
  std::atomic<bool> no_algorithm;  // cuBLASLt finds none
  std::atomic<bool> rounds_badly;  // the last bit of one sample of arithmetic is wrong
};
Faults& faults();

// The device of this thread's current context, or -1.
int current_device();

// For a call that CUDA deems unsafe during a capture. False if it spoiled one, by being made
// outside the relaxed mode.
bool spares_captures();

// Runs `work` now, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

// What cuda::samples_symbol gives.
void* device_samples();

// Whether all of these bytes lie in one allocation.
bool is_device_memory(const void* start, size_t size);

}  // namespace moe_router::test::simulated
