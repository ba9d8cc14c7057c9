// The state that the steps of the kernel hand on. A tile is up to kLanes rows routed together.
#pragma once

#include <limits>

#include "cpu/lanes.hpp"
#include "cpu/select/plan.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Keys are held as integers that order as the floats do. This one is below them all.
constexpr int32_t kNoKey = std::numeric_limits<int32_t>::min();

// Turns a float's bits into its key, with -0 equal to +0, and a key back into the bits.
MOER_INLINE Ints flip_negatives(Ints bits) {
  return hn::IfNegativeThenElse(bits, hn::Sub(hn::Set(kInts, kNoKey), bits), bits);
}
MOER_INLINE Ints key_of(Floats value) { return flip_negatives(hn::BitCast(kInts, value)); }
MOER_INLINE Floats value_of(Ints key) { return hn::BitCast(kFloats, flip_negatives(key)); }

// A softmax over all experts is exp(z - highest) * factor.
struct Softmax {
  float highest;
  float factor;
};

struct Tile {
  // The arrays are left unset, since clearing them shows at T = 1.
  MOER_INLINE Tile(const Plan& its_plan, const kit::Batch& its_batch, std::byte* its_scratch,
                   moer_dtype type)
      : plan(its_plan), batch(its_batch), scratch(its_scratch), dtype(type) {}

  const Plan& plan;
  const kit::Batch& batch;
  std::byte* scratch;
  moer_dtype dtype;  // of the logits

  int count = 0;
  int64_t rows[kLanes];
  const void* logits[kLanes];
  Softmax softmax[kLanes];

  template <class Element>
  [[nodiscard]] MOER_INLINE Element* at(size_t offset) const {
    return reinterpret_cast<Element*>(scratch + offset);
  }

  // The keys that step 6 chooses from, in the order of their ids, then kNoKey up to plan.padded.
  [[nodiscard]] MOER_INLINE int32_t* keys(int lane) const {
    return at<int32_t>(plan.keys) + lane * plan.key_stride;
  }
};

// Each row's picks, K slots apart. Slots from top_k up hold kit::kNoExpert.
template <int K>
struct Picks {
  HWY_ALIGN int32_t ids[kLanes * K];
  HWY_ALIGN float values[kLanes * K];  // logits, then weights
};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
