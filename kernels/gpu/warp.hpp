// What the kernel asks of a warp, and the reductions built on that. A Warp has:
//
//   static constexpr int kWidth;                  16 or 32
//   int lane() const;
//   uint32_t* scratch() const;                    Plan::scratch_words that the lanes share, aligned
//   to
//                                                 kScratchAlignment bytes
//   static void add_one(int32_t*);                atomic across the device
//   static float quotient(float a, float b);      a / b, for a and b from 2^-90 to 2^90 of which
//                                                 one is from 1 to 2
//
// and these, which all lanes must reach together:
//
//   uint32_t exchange(uint32_t, int bits) const;  the value of lane() ^ bits
//   uint32_t ballot(bool) const;                  bit i is lane i's vote
//   uint32_t max(uint32_t) const;                 also min and sum
//   void sync() const;                            lanes see each other's earlier writes
#pragma once

#include "moe_router/kit/exact.hpp"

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

template <class Number>
MOER_DEVICE Number larger(Number a, Number b) {
  return a > b ? a : b;
}

template <class Number>
MOER_DEVICE Number smaller(Number a, Number b) {
  return a < b ? a : b;
}

MOER_DEVICE int count_bits(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// Keys are kit::ordered_bits. This one is below them all, for an expert that is absent or out.
constexpr uint32_t kOut = 0;

// Undoes kit::ordered_bits.
MOER_DEVICE float float_of_key(uint32_t key) {
  return kit::float_of((key & 0x80000000U) != 0 ? key & 0x7FFFFFFFU : 0U - key);
}

template <class Warp>
MOER_DEVICE float highest_of(const Warp& warp, float value) {
  return float_of_key(warp.max(kit::ordered_bits(value)));
}

// A lane's best key. Ids come in rising order, so that among equal keys the lowest stays.
struct Best {
  uint32_t key = kOut;
  int32_t id = -1;

  MOER_DEVICE void add(uint32_t other_key, int32_t other_id) {
    id = other_key > key ? other_id : id;
    key = larger(key, other_key);
  }

  template <class Warp>
  [[nodiscard]] MOER_DEVICE int32_t id_across(const Warp& warp) const {
    const uint32_t best = warp.max(key);
    return static_cast<int32_t>(warp.min(key == best ? static_cast<uint32_t>(id) : ~0U));
  }
};

// kit::ordered_sum, where a lane adds term `turn * kWidth + lane` on each turn.
template <class Warp>
class OrderedSum {
 public:
  MOER_DEVICE void add(int turn, float term) {
    if (kTwoPerLane && turn % 2 != 0) {
      upper_ += term;
    } else {
      lower_ += term;
    }
  }

  // Right in the lanes below `count`, the number of terms.
  [[nodiscard]] MOER_DEVICE float total(const Warp& warp, int count) const {
    float sum = kTwoPerLane ? lower_ + upper_ : lower_;
    MOER_UNROLL
    for (int half = Warp::kWidth / 2; half > 0; half /= 2) {
      if (half < count) sum += kit::float_of(warp.exchange(kit::bits_of(sum), half));
    }
    return sum;
  }

 private:
  static constexpr bool kTwoPerLane = 2 * Warp::kWidth == kit::kPartialSums;
  static_assert(kTwoPerLane || Warp::kWidth == kit::kPartialSums);

  float lower_ = 0.0F;
  float upper_ = 0.0F;
};

}  // namespace moe_router::simt
