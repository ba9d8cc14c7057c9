// The plugin's kernels, as handles for cudaLaunchKernelExC. Each takes one argument.
#pragma once

#include "gpu/job.hpp"
#include "gpu/repack.hpp"

namespace moe_router::cuda {

constexpr int kWarpWidth = 32;

// Takes a simt::Job. A block is kWarpWidth by simt::warps_per_block threads, a warp per row, with
// the plan's scratch for each warp.
const void* route_kernel(const simt::Plan& plan, simt::Kind kind);

// Takes a simt::Repack. The grid's x covers the columns, and its y the rows.
const void* repack_kernel();
constexpr int kRepackColumnsPerThread = 4;

}  // namespace moe_router::cuda
