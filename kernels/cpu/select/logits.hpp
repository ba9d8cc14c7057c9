// Reading, cleaning and capping a row of logits.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/select/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {

MOER_INLINE float widen(float value) { return value; }
MOER_INLINE float widen(Bf16 value) { return kit::from_bf16(value.bits); }
MOER_INLINE float widen(F16 value) { return kit::from_f16(value.bits); }

// The address may lie past the tensor, where pointer arithmetic may not go.
MOER_INLINE void prefetch(const void* from, ptrdiff_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// Calls body(offset, vector) until the row is covered, and reads nothing past its end: the last
// vector overlaps the one before, and a row shorter than a vector is followed by zeros.
template <class Element, class Body>
MOER_INLINE void for_each_vector(const Element* values, int size, const Body& body) {
  Element short_row[kLanes];
  if (HWY_UNLIKELY(size < kLanes)) {
    for (int i = 0; i < kLanes; ++i) short_row[i] = i < size ? values[i] : Element{};
    values = short_row;
    size = kLanes;
  }
  const ptrdiff_t last = size - kLanes;
  HWY_UNROLL(2)
  for (ptrdiff_t offset = 0; offset < last; offset += kLanes)
    body(offset, load_floats(values + offset));
  body(last, load_floats(values + last));
}

inline HWY_NOINLINE void clean(const void* from, moer_dtype dtype, int size, float* to) {
  with_element(dtype, [&](auto* type) MOER_LAMBDA {
    for_each_vector(static_cast<decltype(type)>(from), size,
                    [to](ptrdiff_t offset, Floats z)
                        MOER_LAMBDA { hn::StoreU(Exact::clean(z), kFloats, to + offset); });
  });
}

// Applies step(offset, vector) to whole, aligned vectors of `values`.
template <class Step>
MOER_INLINE void transform(float* values, int size, const Step& step) {
  for (int i = 0; i < size; i += kLanes) {
    hn::Store(step(i, hn::Load(kFloats, values + i)), kFloats, values + i);
  }
}

inline HWY_NOINLINE void softcap(float* values, int size, float cap) {
  transform(values, size, [cap](int, Floats z) MOER_LAMBDA { return Exact::softcap(z, cap); });
}

// The row's logits, cleaned and capped, in scratch.
MOER_INLINE float* capped_logits(const Tile& tile, int row) {
  const moer_routing& routing = tile.batch.routing;
  auto* values = tile.at<float>(tile.plan.row);
  hn::Store(hn::Zero(kFloats), kFloats, values + routing.num_experts / kLanes * kLanes);
  clean(tile.logits[row], tile.dtype, routing.num_experts, values);
  if (routing.logit_softcap != 0) softcap(values, routing.num_experts, routing.logit_softcap);
  return values;
}

// Cleans a row of the bias, or writes zeros where keys are scores without one.
inline void load_bias(const kit::Batch& batch, int64_t index, float* bias) {
  const kit::View given = batch.bias_at(index);
  const int experts = batch.routing.num_experts;
  if (given && given.stride == 1) return clean(given.data, given.dtype, experts, bias);
  for (int i = 0; i < std::max(experts, kLanes); ++i) {
    bias[i] = given && i < experts ? kit::Exact::clean(given.number(i)) : 0.0F;
  }
}

// A row's cleaned bias. Scratch holds the bias's first row, and the other that was used last.
MOER_INLINE const float* bias_of(Tile& tile, int row) {
  const int64_t index = tile.batch.bias_row(tile.tokens[row]);
  if (index == 0) return tile.at<float>(tile.plan.bias);
  auto* bias = tile.at<float>(tile.plan.other_bias);
  if (std::exchange(tile.other_bias_row, index) != index) load_bias(tile.batch, index, bias);
  return bias;
}

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
