// The device and the queue that a router runs on.
#pragma once

#include <sycl/sycl.hpp>

#include "moe_router/kit/backend.hpp"
#include "numbering.hpp"

namespace moe_router::xpu {

constexpr std::string_view kAllowCpuDevice = "allow_cpu_device";
constexpr std::string_view kSubGroupSize = "sub_group_size";

// Runs `body`, and gives SYCL's exceptions a status.
template <class Body>
auto checked(moer_status status, const char* doing, Body body) {
  try {
    return body();
  } catch (const sycl::exception& failure) {
    throw Error(failure.code() == sycl::errc::memory_allocation ? MOER_OUT_OF_MEMORY : status,
                std::string("SYCL failed while ") + doing + ": " + failure.what());
  }
}

inline Error other_runtime(int callers_major) {
  const auto runtime = [](int major) {
    const char* release = major == 8 ? " (oneAPI 2025)" : major == 9 ? " (oneAPI 2026)" : "";
    return "libsycl.so." + std::to_string(major) + release;
  };
  return {MOER_UNSUPPORTED,
          "the queue is from " + runtime(callers_major) + ", and this plugin was built for " +
              runtime(__LIBSYCL_MAJOR_VERSION) +
              "; rebuild it with the caller's oneAPI release: source its setvars.sh, then in "
              "moe-router's source run `pip install . -C cmake.define.MOER_XPU=ON`, or CMake with "
              "-DMOER_XPU=ON in a new build folder"};
}

// Null for no stream.
inline sycl::queue* queue_of(const moer_stream* stream) {
  if (stream == nullptr) return nullptr;
  const moer_stream given = kit::adopt(*stream, "moer_stream");
  if (given.kind != MOER_STREAM_SYCL) {
    throw Error(MOER_INVALID_ARGUMENT,
                "the stream's kind is " + std::to_string(given.kind) + ", wanted MOER_STREAM_SYCL");
  }
  if (given.runtime_major != __LIBSYCL_MAJOR_VERSION) {
    throw other_runtime(given.runtime_major);
  }
  if (given.handle == nullptr) {
    throw Error(MOER_INVALID_ARGUMENT, "the stream's handle is NULL, wanted a sycl::queue*");
  }
  return static_cast<sycl::queue*>(given.handle);
}

inline std::string name_of(const sycl::device& device) {
  return device.get_info<sycl::info::device::name>();
}

inline bool is_intel_gpu(const sycl::device& device) {
  constexpr uint32_t kIntel = 0x8086;
  return device.is_gpu() && device.get_info<sycl::info::device::vendor_id>() == kIntel;
}

// torch asks in the same way with each release.
inline bool is_integrated(const sycl::device& device) {
#if defined(SYCL_EXT_ONEAPI_DEVICE_IS_INTEGRATED_GPU)
  return device.has(sycl::aspect::ext_oneapi_is_integrated_gpu);
#else
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  return device.get_info<sycl::info::device::host_unified_memory>();
#pragma clang diagnostic pop
#endif
}

inline DeviceKind kind_of(const sycl::device& device, bool allow_cpu) {
  using enum DeviceKind;
  if (!is_intel_gpu(device)) return allow_cpu && device.is_cpu() ? kCpu : kUnusable;
  const bool opencl = device.get_backend() == sycl::backend::opencl;
  if (is_integrated(device)) return opencl ? kOpenClIntegrated : kIntegrated;
  return opencl ? kOpenClDiscrete : kDiscrete;
}

// xpu:0, xpu:1 and so on.
inline std::vector<sycl::device> numbered_devices(bool allow_cpu) {
  std::vector<sycl::device> all;
  std::vector<ListedDevice> listed;
  int platforms = 0;
  for (const sycl::platform& platform : sycl::platform::get_platforms()) {
    for (const sycl::device& device : platform.get_devices()) {
      all.push_back(device);
      listed.push_back({kind_of(device, allow_cpu), platforms});
    }
    ++platforms;
  }
  std::vector<sycl::device> devices;
  for (const size_t position : numbered(listed)) devices.push_back(all[position]);
  return devices;
}

inline Error no_gpu(const std::string& found) {
  return {MOER_UNAVAILABLE, found + "; backend_options." + std::string(kAllowCpuDevice) +
                                " lets this backend take the OpenCL CPU device"};
}

inline sycl::device find_device(const kit::Device& wanted) {
  wanted.allow_only({kAllowCpuDevice, kSubGroupSize});
  const bool allow_cpu = wanted.flag(kAllowCpuDevice);
  const sycl::queue* queue = queue_of(wanted.stream());
  const std::vector<sycl::device> devices = numbered_devices(allow_cpu);
  if (queue != nullptr) {
    const sycl::device device = queue->get_device();
    if (kind_of(device, allow_cpu) == DeviceKind::kUnusable) {
      throw no_gpu("the queue's device is " + name_of(device) + ", wanted an Intel GPU");
    }
  } else if (devices.empty()) {
    if (!allow_cpu) throw no_gpu("SYCL finds no Intel GPU device, or no driver for it");
    throw Error(MOER_UNAVAILABLE, "SYCL finds neither an Intel GPU nor an OpenCL CPU device");
  }
  if (wanted.index() >= std::ssize(devices)) {
    throw Error(MOER_UNAVAILABLE, "device xpu:" + std::to_string(wanted.index()) +
                                      " does not exist: SYCL offers " +
                                      std::to_string(devices.size()));
  }
  if (queue == nullptr) return devices[std::max<int64_t>(wanted.index(), 0)];
  // A queue on a tile, or on a GPU that torch does not count, has no number to compare.
  const int64_t index = std::ranges::find(devices, queue->get_device()) - devices.begin();
  if (wanted.index() >= 0 && index != std::ssize(devices) && index != wanted.index()) {
    throw Error(MOER_INVALID_ARGUMENT,
                "the queue is on xpu:" + std::to_string(index) +
                    ", but the config asks for xpu:" + std::to_string(wanted.index()));
  }
  return queue->get_device();
}

inline int sub_group_size(const kit::Device& wanted, const sycl::device& device, int preferred) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  const auto offers = [&](int size) { return std::ranges::count(sizes, size) != 0; };
  int size = offers(preferred) ? preferred : (preferred == 16 ? 32 : 16);
  if (const auto asked = wanted.option(kSubGroupSize)) {
    if (*asked != "16" && *asked != "32") {
      throw Error(MOER_INVALID_ARGUMENT, "backend_options." + std::string(kSubGroupSize) + " is " +
                                             std::string(*asked) + ", wanted 16 or 32");
    }
    size = *asked == "16" ? 16 : 32;
  }
  if (offers(size)) return size;
  throw Error(MOER_UNAVAILABLE,
              "device " + name_of(device) + " has no sub-groups of " + std::to_string(size));
}

// Submits after the queue's earlier work, as on a stream, even if the queue is out of order.
template <class Commands>
void submit(sycl::queue& queue, Commands commands) {
  if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
  queue.submit(commands);
}

}  // namespace moe_router::xpu
