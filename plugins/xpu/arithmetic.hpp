// Whether a device computes the host's bits. Its driver compiles the kernels, and SYCL leaves the
// rounding of division and square roots, and the fate of subnormals, to that driver.
#pragma once

#include "memory.hpp"
#include "moe_router/kit/exact.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::xpu {

// Mixes the bits of the functions that the kernel uses, at a point between -96 and 96.
inline uint32_t arithmetic_sample(uint32_t index) {
  using kit::Exact;
  const float unit = static_cast<float>(static_cast<int32_t>(index * 2654435769U) >> 8) * 0x1p-23F;
  const float z = 96.0F * unit * unit * unit;
  const float sigmoid = Exact::sigmoid(z);
  uint32_t mixed = 0;
  for (const float value : {sigmoid, Exact::sqrtsoftplus(z), Exact::softcap(z, 7.0F),
                            sigmoid * 1e-38F, sigmoid * z + unit}) {
    mixed = mixed * 31 + kit::bits_of(value);
  }
  return mixed;
}

inline void require_exact_arithmetic(Memory& device_memory, sycl::queue& queue) {
  constexpr uint32_t kSamples = 1024;
  const std::shared_ptr<void> memory = device_memory.buffer(kSamples * sizeof(uint32_t));
  auto* results = static_cast<uint32_t*>(memory.get());
  queue.parallel_for(kSamples, [=](size_t index) { results[index] = arithmetic_sample(index); });
  std::vector<uint32_t> got(kSamples);
  queue.copy(results, got.data(), kSamples);
  queue.wait_and_throw();
  const kit::StandardFloatMode mode;
  for (uint32_t index = 0; index < kSamples; ++index) {
    if (got[index] == arithmetic_sample(index)) continue;
    throw Error(MOER_UNAVAILABLE, "the driver of " + name_of(queue.get_device()) +
                                      " does not round as IEEE 754 says, so routes would differ");
  }
}

}  // namespace moe_router::xpu
