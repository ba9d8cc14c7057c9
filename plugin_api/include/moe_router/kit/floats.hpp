// Float bits and the narrower formats, for host and device code.
#pragma once

#include <cstdint>

#include "moe_router/kit/dtypes.hpp"

namespace moe_router::kit {

constexpr float kHighest = 3.40282347e38F;
constexpr float kLowest = -kHighest;

// Devices differ in which NaN an operation gives, so every NaN is stored as this one.
constexpr uint32_t kNanBits = 0x7FC00000U;

MOER_INLINE uint32_t bits_of(float value) {
#if defined(__CUDA_ARCH__)
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(uint32_t, value);
#endif
}

MOER_INLINE float float_of(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

MOER_INLINE float from_bf16(uint16_t bits) { return float_of(uint32_t{bits} << 16); }

// Rounds to nearest even.
MOER_INLINE uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

MOER_INLINE float from_f16(uint16_t bits) {
#if defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest < 0x0400U) return float_of(sign | bits_of(static_cast<float>(rest) * 0x1p-24F));
  const uint32_t exponent_shift = rest < 0x7C00U ? 127 - 15 : 255 - 31;
  return float_of(sign | ((rest << 13) + (exponent_shift << 23)));
#endif
}

// Rounds to nearest even.
MOER_INLINE uint16_t to_f16(float value) {
  const uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  const uint32_t rest = bits_of(value) & 0x7FFFFFFFU;
  uint32_t half = 0x7C00U;
  if (rest > 0x7F800000U) {
    half = 0x7E00U;
  } else if (rest < bits_of(0x1p-14F)) {
    half = bits_of(float_of(rest) + 0.5F) - bits_of(0.5F);  // floats near 0.5 are 2^-24 apart
  } else if (rest < bits_of(65536.0F)) {
    half = (rest - ((127U - 15U) << 23) + 0xFFFU + ((rest >> 13) & 1U)) >> 13;
  }
  return static_cast<uint16_t>(sign | half);
}

MOER_INLINE float from_e4m3(uint8_t bits) {
  const uint32_t sign = (bits & 0x80U) << 24;
  const uint32_t rest = bits & 0x7FU;
  if (rest == 0x7FU) return float_of(kNanBits);
  if (rest < 8) return float_of(sign | bits_of(static_cast<float>(rest) * 0x1p-9F));
  return float_of(sign | ((rest << 20) + ((127U - 7U) << 23)));
}

// 0 stands for 2^-127, which is subnormal in f32.
MOER_INLINE float from_e8m0(uint8_t bits) {
  return float_of(bits == 0xFF ? kNanBits : bits == 0 ? 1U << 22 : uint32_t{bits} << 23);
}

// `code` is four bits.
MOER_INLINE float from_e2m1(uint32_t code) {
  const uint32_t rest = code & 7U;
  const uint32_t magnitude = rest < 2 ? rest * bits_of(0.5F) : (rest << 22) + bits_of(0.5F);
  return float_of((code & 8U) << 28 | magnitude);
}

}  // namespace moe_router::kit
