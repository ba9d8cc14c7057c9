// The selection kernel, with a sub-group for a warp.
#pragma once

#include "device.hpp"
#include "gpu/route.hpp"

namespace moe_router::xpu {

// SYCL's ids must fit an int.
constexpr int64_t kMaxRowsPerLaunch = int64_t{1} << 25;

// Few kernels, since the driver takes seconds over each: narrow ones for up to 128 experts, and
// wide ones for up to 256.
template <int kWidth>
using Compiled = std::conditional_t<kWidth == 16, simt::Sizes<4, 8, simt::kGeneral>,
                                    simt::Sizes<8, simt::kGeneral>>;

inline simt::Plan plan_for(const moer_routing& routing, int width) {
  return width == 16 ? simt::plan_for<Compiled<16>>(routing, width)
                     : simt::plan_for<Compiled<32>>(routing, width);
}

inline int preferred_width(const moer_routing& routing) {
  return plan_for(routing, 16).keys_per_lane == simt::kGeneral ? 32 : 16;
}

template <int kLanes>
struct SubGroup {
  static constexpr int kWidth = kLanes;

  sycl::sub_group group;
  uint32_t* own_scratch;

  [[nodiscard]] int lane() const { return static_cast<int>(group.get_local_linear_id()); }
  [[nodiscard]] uint32_t* scratch() const { return own_scratch; }
  static float quotient(float a, float b) { return a / b; }
  static void add_one(int32_t* count) {
    sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                     sycl::access::address_space::global_space>(*count)
        .fetch_add(1);
  }

  [[nodiscard]] uint32_t exchange(uint32_t value, int bits) const {
    return sycl::permute_group_by_xor(group, value, bits);
  }
  [[nodiscard]] uint32_t ballot(bool vote) const {
    uint32_t bits = 0;
    sycl::ext::oneapi::group_ballot(group, vote).extract_bits(bits);
    return bits;
  }
  [[nodiscard]] uint32_t max(uint32_t value) const {
    return sycl::reduce_over_group(group, value, sycl::maximum<uint32_t>());
  }
  [[nodiscard]] uint32_t min(uint32_t value) const {
    return sycl::reduce_over_group(group, value, sycl::minimum<uint32_t>());
  }
  [[nodiscard]] uint32_t sum(uint32_t value) const {
    return sycl::reduce_over_group(group, value, sycl::plus<uint32_t>());
  }
  void sync() const { sycl::group_barrier(group); }
};

template <int kWidth, class Kernel>
struct RouteKernel {
  simt::Job job;
  sycl::local_accessor<uint32_t> scratch;

  [[sycl::reqd_sub_group_size(kWidth)]] void operator()(sycl::nd_item<1> item) const {
    const sycl::sub_group group = item.get_sub_group();
    const uint32_t warp = group.get_group_linear_id();
    const auto row =
        static_cast<int64_t>(item.get_group(0) * group.get_group_linear_range() + warp);
    if (row >= job.rows) return;
    uint32_t* own = &scratch[warp * job.plan.scratch_words];
    simt::route_row<Kernel>(SubGroup<kWidth>{group, own}, job, row);
  }
};

// A job of no rows compiles the kernel and does nothing else.
template <int kWidth>
void launch_route(sycl::queue& queue, const simt::Job& job) {
  const size_t warps = simt::warps_per_block(job.plan);
  const size_t threads = simt::round_up<size_t>(std::max<int64_t>(job.rows, 1), warps) * kWidth;
  submit(queue, [&](sycl::handler& handler) {
    const sycl::local_accessor<uint32_t> scratch(warps * job.plan.scratch_words, handler);
    simt::with_kernel<Compiled<kWidth>>(job.plan, [&](auto kernel) {
      handler.parallel_for(sycl::nd_range<1>(threads, warps * kWidth),
                           RouteKernel<kWidth, decltype(kernel)>{job, scratch});
    });
  });
}

}  // namespace moe_router::xpu
