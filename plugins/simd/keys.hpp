// Steps 2 to 4: from a row of logits to its keys.
#pragma once

#include <algorithm>

#include "simd/fold.hpp"
#include "simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

// Calls body(offset, vector) until the row is covered, and reads nothing past its end: the last
// vector overlaps the one before, and a row shorter than a vector is followed by zeros.
template <class Element, class Body>
MOER_INLINE void for_each_vector(const Element* row, int size, const Body& body) {
  Element short_row[kLanes];
  if (HWY_UNLIKELY(size < kLanes)) {
    for (int i = 0; i < kLanes; ++i) short_row[i] = i < size ? row[i] : Element{};
    row = short_row;
    size = kLanes;
  }
  const int last = size - kLanes;
  for (int offset = 0; offset < last; offset += kLanes) body(offset, load_floats(row + offset));
  body(last, load_floats(row + last));
}

// Step 2 into a row of f32.
inline HWY_NOINLINE void clean(const void* from, moer_dtype dtype, int size, float* to) {
  with_element(dtype, [&](auto* type) HWY_ATTR {
    for_each_vector(static_cast<decltype(type)>(from), size, [to](int offset, Floats z) HWY_ATTR {
      hn::StoreU(Exact::clean(z), kFloats, to + offset);
    });
  });
}

// Leaves the cleaned bias in scratch, or zeros where keys are scores without one.
inline void prepare_bias(const Tile& tile) {
  const kit::View& given = tile.batch.correction_bias;
  const int experts = tile.batch.routing.num_experts;
  auto* bias = tile.at<float>(tile.plan.bias);
  if (given && given.stride == 1) return clean(given.data, given.dtype, experts, bias);
  for (int i = 0; i < std::max(experts, kLanes); ++i) {
    bias[i] = given && i < experts ? kit::Exact::clean(given.number(i)) : 0.0F;
  }
}

// Step 2 with the soft cap, into scratch.
inline float* capped_logits(const Tile& tile, int lane) {
  const moer_routing& routing = tile.batch.routing;
  auto* row = tile.at<float>(tile.plan.row);
  hn::Store(hn::Zero(kFloats), kFloats, row + routing.num_experts / kLanes * kLanes);
  clean(tile.logits[lane], tile.dtype, routing.num_experts, row);
  if (HWY_UNLIKELY(routing.logit_softcap != 0)) {
    for (int i = 0; i < routing.num_experts; i += kLanes) {
      hn::Store(Exact::softcap(hn::Load(kFloats, row + i), routing.logit_softcap), kFloats,
                row + i);
    }
  }
  return row;
}

// Notes the row's softmax in the tile, and returns its terms.
inline HWY_NOINLINE const float* sum_softmax(Tile& tile, int lane) {
  const int experts = tile.batch.routing.num_experts;
  float* row = capped_logits(tile, lane);
  // Cleaned logits are finite, so these terms are 0.
  std::fill_n(row + experts, kit::kPartialSums, -std::numeric_limits<float>::infinity());

  constexpr int kVectors = kit::kPartialSums / kLanes;
  Floats partial[kVectors];
  for (int i = 0; i < kVectors; ++i) partial[i] = hn::Load(kFloats, row + i * kLanes);
  for (int start = kit::kPartialSums; start < experts; start += kit::kPartialSums) {
    for (int i = 0; i < kVectors; ++i) {
      partial[i] = hn::Max(partial[i], hn::Load(kFloats, row + start + i * kLanes));
    }
  }
  const Floats highest = fold<Highest, kit::kPartialSums>(partial);

  for (Floats& sum : partial) sum = hn::Zero(kFloats);
  for (int start = 0; start < experts; start += kit::kPartialSums) {
    for (int i = 0; i < kVectors; ++i) {
      float* place = row + start + i * kLanes;
      const Floats term = Exact::softmax_term(hn::Load(kFloats, place), highest);
      hn::Store(term, kFloats, place);
      partial[i] = hn::Add(partial[i], term);
    }
  }
  const Floats factor = Exact::softmax_factor(fold<Sum, kit::kPartialSums>(partial));
  tile.softmax[lane] = {hn::GetLane(highest), hn::GetLane(factor)};
  return row;
}

template <class Element, class Score>
MOER_INLINE void add_bias(const Tile& tile, const Element* row, int32_t* keys, const Score& score) {
  const auto* bias = tile.at<float>(tile.plan.bias);
  for_each_vector(row, tile.batch.routing.num_experts, [&](int offset, Floats z) HWY_ATTR {
    hn::StoreU(key_of(hn::Add(score(z), hn::LoadU(kFloats, bias + offset))), kInts, keys + offset);
  });
}

inline HWY_NOINLINE void score_keys(Tile& tile, int lane, int32_t* keys) {
  const moer_routing& routing = tile.batch.routing;
  if (routing.scoring_func == MOER_SCORING_SOFTMAX) {
    const float* terms = sum_softmax(tile, lane);
    const Floats factor = hn::Set(kFloats, tile.softmax[lane].factor);
    return add_bias(tile, terms, keys, [&](Floats term) HWY_ATTR { return hn::Mul(term, factor); });
  }
  const bool capped = routing.logit_softcap != 0;
  const void* logits = capped ? capped_logits(tile, lane) : tile.logits[lane];
  with_element(capped ? MOER_F32 : tile.dtype, [&](auto* type) HWY_ATTR {
    const auto* row = static_cast<decltype(type)>(logits);
    if (routing.scoring_func == MOER_SCORING_SIGMOID) {
      add_bias(tile, row, keys, [](Floats z) HWY_ATTR { return Exact::sigmoid(z); });
    } else if (routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
      add_bias(tile, row, keys,
               [](Floats z) HWY_ATTR { return Exact::sqrtsoftplus(Exact::clean(z)); });
    } else {
      add_bias(tile, row, keys, [](Floats z) HWY_ATTR { return Exact::given_score(z); });
    }
  });
}

MOER_INLINE void logit_keys(const Tile& tile, int lane, int32_t* keys) {
  with_element(tile.dtype, [&](auto* type) HWY_ATTR {
    for_each_vector(static_cast<decltype(type)>(tile.logits[lane]), tile.batch.routing.num_experts,
                    [keys](int offset, Floats z)
                        HWY_ATTR { hn::StoreU(key_of(Exact::clean(z)), kInts, keys + offset); });
  });
}

// Writes the keys of all experts, and notes the row's softmax if weights will need it.
MOER_INLINE void make_keys(Tile& tile, int lane, int32_t* keys) {
  const moer_routing& routing = tile.batch.routing;
  if (kit::keys_are_scores(routing)) {
    score_keys(tile, lane, keys);
  } else {
    logit_keys(tile, lane, keys);
    if (tile.plan.sums_all) sum_softmax(tile, lane);
  }
  if (HWY_UNLIKELY(routing.num_experts < kLanes)) {
    hn::StoreU(hn::Set(kInts, kNoKey), kInts, keys + routing.num_experts);
  }
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
