// Whether a device computes the host's bits. SYCL leaves the rounding of division and square roots,
// and the fate of subnormals, to the driver, and CUDA's quotient and root are our own.
#pragma once

#include <array>
#include <string>

#include "gpu/queue.hpp"
#include "gpu/select/scores.hpp"
#include "moe_router/kit/error.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::simt {

// Mixes the bits of the functions that the kernels use, at a point between -96 and 96. Moderate is
// what they use for a logit that is_moderate.
template <class Moderate>
MOER_INLINE uint32_t arithmetic_sample(uint32_t index) {
  const float unit = static_cast<float>(static_cast<int32_t>(index * 2654435769U) >> 8) * 0x1p-23F;
  const float z = 96.0F * unit * unit * unit;
  const float moderate = z * (kModerateLogit / 96.0F);
  const float sigmoid = Exact::sigmoid(z);
  uint32_t mixed = 0;
  const auto mix = [&](float value) { mixed = mixed * 31 + kit::bits_of(value); };
  mix(sigmoid);
  mix(Exact::sqrtsoftplus(z));
  mix(Exact::softcap(z, 7.0F));
  mix(Moderate::sigmoid(moderate));
  mix(Moderate::sqrtsoftplus(moderate));
  mix(sigmoid * z + unit);                         // not fused
  mix(::fmaf(sigmoid, 1e-38F, unit * 1e-39F));     // subnormals are kept
  mix((z * 1e36F) / (3e38F * (sigmoid + 1e-3F)));  // division is right at both ends of the range
  mix((z * 1e-40F) / (sigmoid + 1.0F));
  return mixed;
}

using ArithmeticSamples = std::array<uint32_t, 1024>;

struct SampleArithmetic {
  struct Job {
    uint32_t* samples;
  };

  template <BlockLike Block>
  static MOER_DEVICE void run(const Block& block, const Job& job) {
    constexpr int kSamples = sizeof(ArithmeticSamples) / sizeof(uint32_t);
    MOER_NO_UNROLL
    for (int index = thread_of(block); index < kSamples; index += threads_of(block)) {
      job.samples[index] = arithmetic_sample<ModerateExact<Block>>(index);
    }
  }
};

// `memory` is the device's, with room for ArithmeticSamples. copy_back(samples) waits for the
// queue.
template <QueueLike Queue, class CopyBack>
void require_exact_arithmetic(const Queue& queue, const std::string& device, void* memory,
                              CopyBack copy_back) {
  queue.template launch<SampleArithmetic>({1, 64, 0}, {static_cast<uint32_t*>(memory)});
  ArithmeticSamples samples{};
  copy_back(samples);
  const kit::StandardFloatMode mode;
  for (uint32_t index = 0; index < samples.size(); ++index) {
    if (samples[index] == arithmetic_sample<Exact>(index)) continue;
    throw Error(MOER_UNAVAILABLE,
                device + " or its driver does not round as IEEE 754 says, so routes would differ");
  }
}

}  // namespace moe_router::simt
