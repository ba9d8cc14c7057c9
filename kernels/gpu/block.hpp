// What a kernel asks of the device. CUDA, SYCL and the tests' stand-in each supply a block; in
// SYCL's words a block is a work-group, a warp a sub-group, and shared memory is local memory.
#pragma once

#include <concepts>

#include "moe_router/kit/floats.hpp"

#if defined(__CUDACC__)
#define MOER_DEVICE __device__ __forceinline__
#else
#define MOER_DEVICE inline
#endif

// An array stays in registers only if every loop over it is unrolled.
#if defined(__CUDA_ARCH__) || defined(__SYCL_DEVICE_ONLY__)
#define MOER_UNROLL _Pragma("unroll")
#define MOER_UNROLL_4 _Pragma("unroll 4")
#define MOER_NO_UNROLL _Pragma("unroll 1")
#else
#define MOER_UNROLL
#define MOER_UNROLL_4
#define MOER_NO_UNROLL
#endif

namespace moe_router::simt {

// Limits that every device meets without being asked.
constexpr int kMaxThreads = 256;
constexpr int kMaxSharedWords = 12 << 10;
constexpr int kSharedAlignment = 16;  // bytes

// One thread's view of its warp.
template <class Warp>
concept WarpLike = requires(const Warp warp, uint32_t value, int32_t* count, float x) {
  requires Warp::kWidth == 16 || Warp::kWidth == 32;
  { warp.lane() } -> std::same_as<int>;
  Warp::add_one(count);  // atomic across the device
  // Correctly rounded, but only for operands from 2^-90 to 2^90, so that they need not branch. One
  // of a quotient's operands is also from 1 to 4.
  { Warp::quotient(x, x) } -> std::same_as<float>;
  { Warp::root(x) } -> std::same_as<float>;

  // All lanes must reach each of these together.
  { warp.shuffle(value, 1) } -> std::same_as<uint32_t>;  // every lane names the same one
  { warp.shuffle_xor(value, 1) } -> std::same_as<uint32_t>;
  { warp.ballot(true) } -> std::same_as<uint32_t>;  // bit i is lane i's vote
  { warp.max(value) } -> std::same_as<uint32_t>;
  { warp.min(value) } -> std::same_as<uint32_t>;
  { warp.sum(value) } -> std::same_as<uint32_t>;
  warp.sync_warp();  // the lanes then see each other's earlier writes
};

// One thread's view of its warp and its block.
template <class Block>
concept BlockLike = WarpLike<Block> && requires(const Block block) {
  { block.index() } -> std::same_as<int>;  // of the block, below blocks()
  { block.blocks() } -> std::same_as<int>;
  { block.warp() } -> std::same_as<int>;  // of the thread's warp, below warps()
  { block.warps() } -> std::same_as<int>;
  { block.shared() } -> std::same_as<uint32_t*>;  // uninitialized
  // A barrier that all threads must reach. They then see each other's writes, to global memory too.
  block.sync_block();
};

template <BlockLike Block>
MOER_DEVICE int thread_of(const Block& block) {
  return block.warp() * Block::kWidth + block.lane();
}

template <BlockLike Block>
MOER_DEVICE int threads_of(const Block& block) {
  return block.warps() * Block::kWidth;
}

template <int kCount, class Step>
MOER_DEVICE void unrolled(Step step) {
  MOER_UNROLL
  for (int j = 0; j < kCount; ++j) step(j);
}

template <int kRows, int kColumns, class Step>
MOER_DEVICE void unrolled(Step step) {
  unrolled<kRows>([&](int i) { unrolled<kColumns>([&](int j) { step(i, j); }); });
}

// nvcc keeps std::max and std::min from device code.
template <class Number>
MOER_INLINE Number larger(Number a, Number b) {
  return a > b ? a : b;
}

template <class Number>
MOER_INLINE Number smaller(Number a, Number b) {
  return a < b ? a : b;
}

MOER_DEVICE int count_bits(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// How many of the lanes in `votes` come before this one.
template <WarpLike Warp>
MOER_DEVICE int rank_among(const Warp& warp, uint32_t votes) {
  return count_bits(votes & ((1U << warp.lane()) - 1));
}

}  // namespace moe_router::simt
