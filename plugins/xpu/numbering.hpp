// Which devices "xpu:N" counts. They are torch's, so that a tensor and a router agree on N.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace moe_router::xpu {

// In the order of preference. Level Zero and OpenCL each list the same GPUs, and torch knows only
// Level Zero's.
enum class DeviceKind : uint8_t {
  kDiscrete,
  kIntegrated,
  kOpenClDiscrete,
  kOpenClIntegrated,
  kCpu,
  kUnusable,
};

struct ListedDevice {
  DeviceKind kind;
  int platform;

  bool operator==(const ListedDevice&) const = default;
};

// The positions of xpu:0, xpu:1 and so on in SYCL's list: the devices of the best kind, on the
// first platform that has one.
inline std::vector<size_t> numbered(std::span<const ListedDevice> devices) {
  const auto best = std::ranges::min_element(devices, {}, &ListedDevice::kind);
  std::vector<size_t> positions;
  for (size_t i = 0; i < devices.size(); ++i) {
    if (devices[i] == *best && best->kind != DeviceKind::kUnusable) positions.push_back(i);
  }
  return positions;
}

}  // namespace moe_router::xpu
