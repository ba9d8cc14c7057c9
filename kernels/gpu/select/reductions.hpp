// Maxima and sums across a warp, in the contract's order.
#pragma once

#include "gpu/block.hpp"
#include "moe_router/kit/exact.hpp"

namespace moe_router::simt {

// Keys are kit::ordered_bits. This one is below them all, for an expert that is absent or out.
constexpr uint32_t kOut = 0;

// Undoes kit::ordered_bits.
MOER_DEVICE float float_of_key(uint32_t key) {
  return kit::float_of((key & 0x80000000U) != 0 ? key & 0x7FFFFFFFU : 0U - key);
}

template <WarpLike Warp>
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

  template <WarpLike Warp>
  [[nodiscard]] MOER_DEVICE int32_t id_across(const Warp& warp) const {
    const uint32_t best = warp.max(key);
    return static_cast<int32_t>(warp.min(key == best ? static_cast<uint32_t>(id) : ~0U));
  }
};

// The two best keys of a group of two or more.
struct BestTwo {
  uint32_t first = kOut;
  uint32_t second = kOut;

  MOER_DEVICE void add(uint32_t key) {
    second = larger(second, smaller(first, key));
    first = larger(first, key);
  }

  [[nodiscard]] MOER_DEVICE uint32_t group_key(const moer_routing& routing) const {
    if (routing.group_score == MOER_GROUP_SCORE_MAX) return first;
    return kit::ordered_bits(float_of_key(first) + float_of_key(second));
  }
};

// kit::ordered_sum, where a lane's j-th term is term `j * kWidth + lane`.
template <WarpLike Warp>
class OrderedSum {
 public:
  MOER_DEVICE void add(int j, float term) {
    if (kTwoPerLane && j % 2 != 0) {
      upper_ += term;
    } else {
      lower_ += term;
    }
  }

  // Valid only in the lanes below `count`, the number of terms.
  [[nodiscard]] MOER_DEVICE float total(const Warp& warp, int count) const {
    float sum = kTwoPerLane ? lower_ + upper_ : lower_;
    MOER_UNROLL
    for (int half = Warp::kWidth / 2; half > 0; half /= 2) {
      if (half < count) sum += kit::float_of(warp.shuffle_xor(kit::bits_of(sum), half));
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
