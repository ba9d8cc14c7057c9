// Launches the shared kernels on a SYCL queue, with a sub-group for a warp.
#pragma once

#include "device.hpp"
#include "gpu/kernels.hpp"

namespace moe_router::xpu {

// A simt::BlockLike.
template <int kLanes>
class WorkGroup {
 public:
  static constexpr int kWidth = kLanes;

  WorkGroup(const sycl::nd_item<1>& item, uint32_t* shared)
      : group_(item.get_group()), sub_group_(item.get_sub_group()), shared_(shared) {}

  static float quotient(float a, float b) { return a / b; }
  static float root(float a) { return ::sqrtf(a); }
  static void add_one(int32_t* count) {
    sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                     sycl::access::address_space::global_space>(*count)
        .fetch_add(1);
  }

  [[nodiscard]] int lane() const { return static_cast<int>(sub_group_.get_local_linear_id()); }
  [[nodiscard]] uint32_t shuffle(uint32_t value, int from) const {
    return sycl::group_broadcast(sub_group_, value, from);
  }
  [[nodiscard]] uint32_t shuffle_xor(uint32_t value, int bits) const {
    return sycl::permute_group_by_xor(sub_group_, value, bits);
  }
  [[nodiscard]] uint32_t ballot(bool vote) const {
    uint32_t bits = 0;
    sycl::ext::oneapi::group_ballot(sub_group_, vote).extract_bits(bits);
    return bits;
  }
  [[nodiscard]] uint32_t max(uint32_t value) const {
    return sycl::reduce_over_group(sub_group_, value, sycl::maximum<uint32_t>());
  }
  [[nodiscard]] uint32_t min(uint32_t value) const {
    return sycl::reduce_over_group(sub_group_, value, sycl::minimum<uint32_t>());
  }
  [[nodiscard]] uint32_t sum(uint32_t value) const {
    return sycl::reduce_over_group(sub_group_, value, sycl::plus<uint32_t>());
  }
  void sync_warp() const { sycl::group_barrier(sub_group_); }

  [[nodiscard]] int index() const { return static_cast<int>(group_.get_group_linear_id()); }
  [[nodiscard]] int blocks() const { return static_cast<int>(group_.get_group_linear_range()); }
  [[nodiscard]] int warp() const { return static_cast<int>(sub_group_.get_group_linear_id()); }
  [[nodiscard]] int warps() const { return static_cast<int>(sub_group_.get_group_linear_range()); }
  [[nodiscard]] uint32_t* shared() const { return shared_; }
  void sync_block() const { sycl::group_barrier(group_); }

 private:
  sycl::group<1> group_;
  sycl::sub_group sub_group_;
  uint32_t* shared_;
};

template <int kWidth, class Kernel>
struct SyclKernel {
  static_assert(alignof(sycl::uint4) == simt::kSharedAlignment);

  typename Kernel::Job job;
  sycl::local_accessor<sycl::uint4> shared;
  bool idle;

  [[sycl::reqd_sub_group_size(kWidth)]] void operator()(sycl::nd_item<1> item) const {
    if (idle) return;
    Kernel::run(WorkGroup<kWidth>(item, reinterpret_cast<uint32_t*>(&shared[0])), job);
  }
};

// A simt::QueueLike.
template <int kLanes>
class Queue {
 public:
  static constexpr int kWidth = kLanes;
  static constexpr int64_t kMaxBlocks = simt::kPortableMaxBlocks;
  // Few, since the driver takes seconds over each: narrow ones for up to 128 experts, and wide ones
  // for up to 256.
  using SelectKernels =
      std::conditional_t<kWidth == 16, simt::SelectSizes<simt::Kind::kAny, 4, 8, simt::kGeneral>,
                         simt::SelectSizes<simt::Kind::kAny, 8, simt::kGeneral>>;

  explicit Queue(sycl::queue& queue) : queue_(&queue) {}

  [[nodiscard]] sycl::queue& handle() const { return *queue_; }

  // An idle launch makes the driver compile the kernel, and shows that the largest block fits.
  template <class Kernel>
  void load() const {
    enqueue<Kernel>({1, simt::kMaxThreads, simt::kMaxSharedWords}, {}, true);
  }

  template <class Kernel>
  void launch(const simt::Grid& grid, const typename Kernel::Job& job) const {
    enqueue<Kernel>(grid, job, false);
  }

 private:
  template <class Kernel>
  void enqueue(const simt::Grid& grid, const typename Kernel::Job& job, bool idle) const {
    submit(*queue_, [&](sycl::handler& handler) {
      const size_t vectors = std::max(kit::divide_up(grid.shared_words, 4), 1);
      const sycl::local_accessor<sycl::uint4> shared(vectors, handler);
      handler.parallel_for(sycl::nd_range<1>(grid.blocks * grid.threads, grid.threads),
                           SyclKernel<kWidth, Kernel>{job, shared, idle});
    });
  }

  sycl::queue* queue_;
};

}  // namespace moe_router::xpu
