#include "launch.hpp"

namespace moe_router::cuda {
namespace {

// Returns the architecture that the kernel was compiled for.
int load(const Gpu& gpu, const void* kernel) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess) return attributes.ptxVersion;
  throw Error(MOER_UNAVAILABLE, "the kernels do not load on " + gpu.name + " (sm_" +
                                    std::to_string(gpu.architecture) +
                                    "): " + cudaGetErrorString(status));
}

void launch(const cudaLaunchConfig_t& config, const void* kernel, void* argument) {
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

}  // namespace

RouteLauncher::RouteLauncher(const Gpu& gpu, const Context& context, const simt::Plan& plan,
                             const moer_routing& routing, bool programmatic) {
  const Context::Scope scope(context);
  load(gpu, repack_kernel());
  load(gpu, route_kernel(plan, simt::usual_kind(plan, routing)));
  const int compiled_for = load(gpu, route_kernel(plan, simt::Kind::kAny));
  // Only code for sm_90 waits for the kernel before it, and graphs hold such launches from 12.3.
  programmatic_ = programmatic && compiled_for >= 90 && gpu.driver_version >= 12030;
}

void RouteLauncher::operator()(simt::Job job, cudaStream_t stream) const {
  const int warps = simt::warps_per_block(job.plan);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  launch({.gridDim = dim3(simt::divide_up(job.rows, warps)),
          .blockDim = dim3(kWarpWidth, warps),
          .dynamicSmemBytes = sizeof(uint32_t) * job.plan.scratch_words * warps,
          .stream = stream,
          .attrs = &early,
          .numAttrs = programmatic_ ? 1U : 0U},
         route_kernel(job.plan, simt::kind_of(job)), &job);
}

void launch_repack(simt::Repack job, cudaStream_t stream) {
  constexpr int kThreads = 256;
  launch({.gridDim =
              dim3(simt::divide_up(job.to.stride, kThreads * kRepackColumnsPerThread), job.to_rows),
          .blockDim = dim3(kThreads),
          .dynamicSmemBytes = 0,
          .stream = stream,
          .attrs = nullptr,
          .numAttrs = 0},
         repack_kernel(), &job);
}

}  // namespace moe_router::cuda
