#include <array>

#include "gpu/kernels.hpp"
#include "kernels.hpp"

namespace moe_router::cuda {

extern __shared__ uint4 shared_memory[];
static_assert(alignof(uint4) == simt::kSharedAlignment);

__device__ uint32_t arithmetic_samples[sizeof(simt::ArithmeticSamples) / sizeof(uint32_t)];

class Block {
 public:
  static constexpr int kWidth = kWarpWidth;

  // The shuffle tells the compiler that all lanes have the same warp, and so branch alike on it.
  MOER_DEVICE Block() : warp_(static_cast<int>(__shfl_sync(kAll, threadIdx.y, 0))) {}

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

  // The same for sqrtf.
  static MOER_INLINE float root(float a) {
    float inverse = 0.0F;
#if defined(__CUDA_ARCH__)
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(a));
#endif
    const float estimate = a * inverse;
    return fmaf(fmaf(-estimate, estimate, a), 0.5F * inverse, estimate);
  }

  static MOER_DEVICE void add_one(int32_t* count) { atomicAdd(count, 1); }

  MOER_DEVICE int lane() const {
    __builtin_assume(threadIdx.x < kWidth);
    return static_cast<int>(threadIdx.x);
  }
  MOER_DEVICE uint32_t shuffle(uint32_t value, int from) const {
    return __shfl_sync(kAll, value, from);
  }
  MOER_DEVICE uint32_t shuffle_xor(uint32_t value, int bits) const {
    return __shfl_xor_sync(kAll, value, bits);
  }
  MOER_DEVICE uint32_t ballot(bool vote) const { return __ballot_sync(kAll, vote); }
  MOER_DEVICE uint32_t max(uint32_t value) const { return __reduce_max_sync(kAll, value); }
  MOER_DEVICE uint32_t min(uint32_t value) const { return __reduce_min_sync(kAll, value); }
  MOER_DEVICE uint32_t sum(uint32_t value) const { return __reduce_add_sync(kAll, value); }
  MOER_DEVICE void sync_warp() const { __syncwarp(); }

  MOER_DEVICE int index() const { return static_cast<int>(blockIdx.x); }
  MOER_DEVICE int blocks() const { return static_cast<int>(gridDim.x); }
  MOER_DEVICE int warp() const { return warp_; }
  MOER_DEVICE int warps() const { return static_cast<int>(blockDim.y); }
  MOER_DEVICE uint32_t* shared() const { return reinterpret_cast<uint32_t*>(shared_memory); }
  MOER_DEVICE void sync_block() const { __syncthreads(); }

 private:
  static constexpr unsigned kAll = 0xFFFFFFFFU;

  int warp_;
};

namespace {

template <class Kernel>
constexpr bool kFeedsNextKernel = requires {
  Kernel::kFeedsNextKernel;
};

constexpr int min_select_blocks(int keys, simt::Kind kind) {
  if (kind == simt::Kind::kAny) {
    if (keys == simt::kGeneral) return 3;
    return keys <= 8 ? 4 : keys <= 16 ? 3 : 1;
  }
#if __CUDA_ARCH__ == 900
  if (keys <= 8) return 5;  // which spills on some other GPUs
#endif
  return keys <= 16 ? 4 : 2;
}

// Blocks that must fit a multiprocessor, which caps a thread's registers at 256 over this. Left to
// itself (0), ptxas spills some selection kernels in order to fit more, and fits too few GEMMs.
template <class Kernel>
constexpr int kMinBlocks = 0;
template <int... kSizes>
constexpr int kMinBlocks<simt::Gemm<kSizes...>> = 2;
template <int kOwn>
constexpr int kMinBlocks<simt::DecodeGemm<kOwn>> = 2;
template <int kKeys, simt::Kind kKind>
constexpr int kMinBlocks<simt::Select<kKeys, kKind>> = min_select_blocks(kKeys, kKind);

template <class Kernel>
__global__ void __launch_bounds__(simt::kMaxThreads, kMinBlocks<Kernel>)
    run(const __grid_constant__ typename Kernel::Job job) {
  // A programmatic launch may start before the stream's earlier kernel ends, so no memory is
  // touched before this wait. In an ordinary launch it does nothing.
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // The caller's next kernel is not let in early: its waiting blocks would slow the experts'.
  if constexpr (kFeedsNextKernel<Kernel>) asm volatile("griddepcontrol.launch_dependents;");
#endif
  Kernel::run(Block(), job);
}

template <class... Kernels>
std::array<const void*, sizeof...(Kernels)> handles_of(simt::KernelList<Kernels...> /*list*/) {
  return {reinterpret_cast<const void*>(&run<Kernels>)...};
}

}  // namespace

const void* kernel_handle(int index) {
  static const auto handles = handles_of(simt::AllKernels{});
  return handles[index];
}

const void* samples_symbol() { return &arithmetic_samples; }

}  // namespace moe_router::cuda
