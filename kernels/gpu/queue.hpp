// What host code asks of a backend in order to launch kernels. A kernel is a type with
//
//   using Job = ...;                                   its one argument, passed by value
//   static void run(const Block&, const Job&);         for any BlockLike
//
// It adds `static constexpr bool kFeedsNextKernel = true` if one of ours always follows it, which a
// backend may then schedule early.
#pragma once

#include <algorithm>
#include <type_traits>

#include "gpu/block.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

struct Grid {
  int64_t blocks;    // at least 1
  int threads;       // whole warps, up to kMaxThreads
  int shared_words;  // per block, up to kMaxSharedWords
};

template <class... Kernels>
struct KernelList {
  static constexpr int kSize = sizeof...(Kernels);

  template <class Visit>
  static constexpr void each(Visit visit) {
    (visit(Kernels{}), ...);
  }

  template <class Kernel>
  static consteval int index_of() {
    static_assert((std::is_same_v<Kernel, Kernels> || ...), "the kernel is not in the list");
    int index = 0;
    static_cast<void>(((!std::is_same_v<Kernel, Kernels> && ++index != 0) && ...));
    return index;
  }

  template <class... Others>
  constexpr KernelList<Kernels..., Others...> operator+(KernelList<Others...> /*others*/) const {
    return {};
  }
};

namespace detail {

struct AnyKernel {
  using Job = int;
};

}  // namespace detail

// A stream or a SYCL queue. Kernels run in the order of their launches.
template <class Queue>
concept QueueLike = requires(const Queue queue, Grid grid) {
  requires(Queue::kWidth > 0);
  requires(Queue::kMaxBlocks > 0);  // more work takes several launches, or blocks that loop
  typename Queue::SelectKernels;    // a KernelList of the selection kernels that it has
  queue.template load<detail::AnyKernel>();  // does now what a first launch would wait for
  queue.template launch<detail::AnyKernel>(grid, 0);
};

template <QueueLike Queue, class... Kernels>
void load(const Queue& queue, KernelList<Kernels...> /*kernels*/) {
  (queue.template load<Kernels>(), ...);
}

// A block with a thread for each of `count` items, as far as they go.
template <QueueLike Queue>
int threads_for(int64_t count) {
  return static_cast<int>(std::min<int64_t>(kit::round_up(count, Queue::kWidth), kMaxThreads));
}

// SYCL counts a grid's threads in an int.
constexpr int64_t kPortableMaxBlocks = INT32_MAX / kMaxThreads;

}  // namespace moe_router::simt
