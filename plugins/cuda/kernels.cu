#include "gpu/route.hpp"
#include "kernels.hpp"

namespace moe_router::cuda {
namespace {

extern __shared__ uint4 block_scratch[];
static_assert(sizeof(uint4) == simt::kScratchAlignment);

struct Warp {
  static constexpr int kWidth = kWarpWidth;
  static constexpr unsigned kAll = 0xFFFFFFFFU;

  // `a / b` compiles to these steps and a branch for extreme exponents, and that branch keeps a
  // lane's divisions from overlapping.
  static MOER_INLINE float quotient(float a, float b) {
    float inverse = 0.0F;
#if defined(__CUDA_ARCH__)
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
#endif
    inverse = fmaf(inverse, fmaf(-b, inverse, 1.0F), inverse);
    const float estimate = a * inverse;
    return fmaf(inverse, fmaf(-b, estimate, a), estimate);
  }

  uint32_t* own_scratch;

  MOER_DEVICE int lane() const {
    __builtin_assume(threadIdx.x < kWidth);
    return static_cast<int>(threadIdx.x);
  }
  MOER_DEVICE uint32_t* scratch() const { return own_scratch; }
  static MOER_DEVICE void add_one(int32_t* count) { atomicAdd(count, 1); }

  MOER_DEVICE uint32_t exchange(uint32_t value, int bits) const {
    return __shfl_xor_sync(kAll, value, bits);
  }
  MOER_DEVICE uint32_t ballot(bool vote) const { return __ballot_sync(kAll, vote); }
  MOER_DEVICE uint32_t max(uint32_t value) const { return __reduce_max_sync(kAll, value); }
  MOER_DEVICE uint32_t min(uint32_t value) const { return __reduce_min_sync(kAll, value); }
  MOER_DEVICE uint32_t sum(uint32_t value) const { return __reduce_add_sync(kAll, value); }
  MOER_DEVICE void sync() const { __syncwarp(); }
};

// A programmatic launch may start before the stream's earlier kernel ends, so no memory is touched
// before the wait. Such a launch after this one does the same. Otherwise both do nothing.
MOER_DEVICE void follow_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Kernel>
__global__ void __launch_bounds__(simt::kMaxWarpsPerBlock* kWarpWidth)
    route(const __grid_constant__ simt::Job job) {
  follow_earlier_kernel();
  // The shuffle tells the compiler that all lanes have the same row, and so take the same branches.
  const unsigned warp = __shfl_sync(Warp::kAll, threadIdx.y, 0);
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + warp;
  if (row >= job.rows) return;
  uint4* scratch = block_scratch + warp * (static_cast<unsigned>(job.plan.scratch_words) / 4);
  simt::route_row<Kernel>(Warp{reinterpret_cast<uint32_t*>(scratch)}, job, row);
}

__global__ void repack(const __grid_constant__ simt::Repack job) {
  for (int i = 0; i < kRepackColumnsPerThread; ++i) {
    const int64_t column = (blockIdx.x * kRepackColumnsPerThread + i) * blockDim.x + threadIdx.x;
    if (column < job.to.stride) job.copy(blockIdx.y, column);
  }
}

}  // namespace

const void* route_kernel(const simt::Plan& plan, simt::Kind kind) {
  const void* found = nullptr;
  simt::with_kernel(plan, kind, [&](auto kernel) {
    found = reinterpret_cast<const void*>(&route<decltype(kernel)>);
  });
  return found;
}

const void* repack_kernel() { return reinterpret_cast<const void*>(&repack); }

}  // namespace moe_router::cuda
