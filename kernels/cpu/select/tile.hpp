// The state that the steps of the kernel hand on. A tile is up to kLanes rows routed together.
//
// What a vector's lanes hold changes twice on the way. With four lanes, rows a to d and K = 2:
//
//   keys                  best in each lane      merged across lanes     picks
//   lanes are experts     lanes are experts      lanes are rows          lanes are slots
//
//   a0 a1 a2 a3           a4 a1 a6 a3  1st       a6 b2 c7 d0  1st        a6 a1 b2 b5
//   a4 a5 a6 a7     ->    a0 a5 a2 a7  2nd   ->  a1 b5 c3 d4  2nd   ->   c7 c3 d0 d4
//   b0 b1 b2 b3           b0 b5 b2 b7  1st
//   ...                   ...
#pragma once

#include <bit>
#include <limits>

#include "cpu/lanes.hpp"
#include "cpu/select/plan.hpp"
#include "moe_router/kit/sizes.hpp"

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

// How a tile's rows get their picks.
enum class Method {
  kGiven,     // from the caller's ids
  kExact,     // from every expert's exact key
  kScreened,  // from estimated keys, and the exact keys of a shortlist
};

// A bit for each of a tile's rows, or for each lane.
using RowBits = uint32_t;

template <class Mask>
MOER_INLINE RowBits bits_of(Mask mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(kInts, hn::RebindMask(kInts, mask), bytes);
  return bytes[0] | RowBits{bytes[1]} << 8;
}

// An integer for each row, to be used one by one and as a vector.
struct RowInts {
  MOER_INLINE explicit RowInts(Ints values) { hn::Store(values, kInts, of); }
  [[nodiscard]] MOER_INLINE Ints all() const { return hn::Load(kInts, of); }

  HWY_ALIGN int32_t of[kLanes];
};

// What a step has left in Picks::values.
enum class Values { kNone, kCleanLogits, kScores };

// Each row's picks, K slots apart. Slots from top_k up hold kit::kNoExpert.
template <int K>
struct Picks {
  HWY_ALIGN int32_t ids[kLanes * K];
  HWY_ALIGN float values[kLanes * K];  // logits, then scores, then weights
};

// What all the tiles of one call share.
struct Call {
  const Plan& plan;
  const kit::Batch& batch;
  std::byte* scratch;
  moer_dtype dtype;   // of the logits
  int64_t row_bytes;  // from one row of them to the next
};

struct Tile : Call {
  // The arrays are left unset, since clearing them shows at T = 1.
  MOER_INLINE Tile(const Call& call, Method its_method) : Call(call), method(its_method) {}

  Method method;
  int count = 0;
  bool is_dense = false;       // whether it holds kLanes neighbouring rows, in order
  int64_t other_bias_row = 0;  // the row of correction_bias at plan.other_bias, if not 0
  int64_t tokens[kLanes];      // each row's index in the call
  const void* logits[kLanes];
  Softmax softmax[kLanes];

  template <class Element>
  [[nodiscard]] MOER_INLINE Element* at(size_t offset) const {
    return reinterpret_cast<Element*>(scratch + offset);
  }

  // The candidates' keys, in the order of their ids, then kNoKey up to plan.padded.
  [[nodiscard]] MOER_INLINE int32_t* keys(int row) const {
    return at<int32_t>(plan.keys) + row * plan.key_stride;
  }

  // The keys of all experts, which are the candidates unless groups are dropped.
  [[nodiscard]] MOER_INLINE int32_t* all_keys(int row) const {
    return plan.drops_groups ? at<int32_t>(plan.all_keys) + row * plan.row_stride : keys(row);
  }

  // For a shared_weight_func other than constant: a shared expert's weight in each row.
  [[nodiscard]] MOER_INLINE float* shared_weights(int shared) const {
    return at<float>(plan.terms) + (batch.routing.top_k + shared) * kLanes;
  }

  [[nodiscard]] MOER_INLINE bool keeps_scores() const { return count <= kMaxKeptScoreRows; }

  // A row's exact scores. Unless the tile keeps them, the next row overwrites them.
  [[nodiscard]] MOER_INLINE float* scores(int row) const {
    return at<float>(plan.scores) + (keeps_scores() ? row * plan.row_stride : 0);
  }

  [[nodiscard]] MOER_INLINE RowBits all_rows() const { return (RowBits{1} << count) - 1; }
};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
