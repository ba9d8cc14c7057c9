/* What one core can do at best, compiled for the building CPU. experts.py calls it on each thread.
 */
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#define EXPORT __attribute__((visibility("default")))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef uint64_t Words __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));

/* Reads both halves side by side, which keeps more lines in flight than one stream does. */
EXPORT uint64_t read_bytes(const char* memory, size_t size) {
  Words sum = {0};
  for (size_t at = 0; at + VECTOR_BYTES <= size / 2; at += VECTOR_BYTES) {
    sum ^= *(const Words*)(memory + at) ^ *(const Words*)(memory + size / 2 + at);
  }
  return sum[0];
}

/* Returns how many floating-point operations it did: bf16 dot products if the CPU has them and
 * `bf16` is set, and otherwise f32 multiply-adds. It does not use AMX. */
EXPORT double multiply_add(int64_t steps, int bf16) {
  enum { kChains = VECTOR_BYTES == 32 ? 12 : 16, kLanes = VECTOR_BYTES / sizeof(float) };
  volatile Floats opaque = {0};
  const Floats factor = opaque;
  Floats sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = opaque;
#if defined(__AVX512BF16__)
  for (int64_t step = 0; bf16 && step < steps; ++step) {
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) {
      sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)factor, (__m512bh)factor);
    }
  }
#else
  bf16 = 0;
#endif
  for (int64_t step = 0; !bf16 && step < steps; ++step) {
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < kChains; ++i) opaque = sums[i];
  return (bf16 ? 4.0 : 2.0) * kLanes * kChains * (double)steps;
}
