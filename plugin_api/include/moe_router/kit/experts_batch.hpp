// `experts` as one flat value that a kernel can take, and its steps on single entries.
// When a workspace is asked for, everything is set but the data pointers.
#pragma once

#include "moe_router/kit/view.hpp"

namespace moe_router::kit {

// A moer_stack without its shape. Strides are in elements, and may be 0 or negative.
struct Stack {
  const void* data = nullptr;
  moer_dtype dtype = 0;  // 0 if it is absent
  int64_t expert_stride = 0;
  int64_t output_stride = 0;
  int64_t input_stride = 0;

  MOER_INLINE explicit operator bool() const { return dtype != 0; }

  template <class Element>
  [[nodiscard]] MOER_INLINE const Element* at(int64_t expert, int64_t output = 0,
                                              int64_t input = 0) const {
    return static_cast<const Element*>(data) +
           (expert * expert_stride + output * output_stride + input * input_stride);
  }

  // NaN for a type that packs two values in an element.
  [[nodiscard]] MOER_INLINE float number(int64_t expert, int64_t output = 0,
                                         int64_t input = 0) const {
    switch (dtype) {
      case MOER_F32: return *at<float>(expert, output, input);
      case MOER_BF16: return from_bf16(*at<uint16_t>(expert, output, input));
      case MOER_F16: return from_f16(*at<uint16_t>(expert, output, input));
      case MOER_F8_E4M3: return from_e4m3(*at<uint8_t>(expert, output, input));
      case MOER_E8M0: return from_e8m0(*at<uint8_t>(expert, output, input));
      default: return float_of(kNanBits);
    }
  }
};

// L matrices. weight.input_stride is 1, unless the weight is a float and transposed: then its
// output_stride is 1 or 2. Only a quantized weight has scales, and it need not.
struct Projection {
  Stack weight, scales, bias, multiplier;
  int64_t outputs = 0;  // N
  int64_t inputs = 0;   // K, in values: twice the elements of a 4-bit weight
  // The entries that share a scale: at most N by K, and all of them without scales.
  int64_t block_outputs = 0;
  int64_t block_inputs = 0;

  MOER_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
  [[nodiscard]] MOER_INLINE bool is_transposed() const { return weight.input_stride != 1; }

  // An entry of the matrix is value * scale * multiplier_of.
  [[nodiscard]] MOER_INLINE float value(int64_t expert, int64_t output, int64_t input) const {
    if (weight.dtype != MOER_FP4X2 && weight.dtype != MOER_INT4X2) {
      return weight.number(expert, output, input);
    }
    const int code = *weight.at<uint8_t>(expert, output, input / 2) >> input % 2 * 4 & 15;
    return weight.dtype == MOER_FP4X2 ? from_e2m1(code) : static_cast<float>(code - 8);
  }
  [[nodiscard]] MOER_INLINE float scale(int64_t expert, int64_t output, int64_t input) const {
    return scales ? scales.number(expert, output / block_outputs, input / block_inputs) : 1.0F;
  }
  [[nodiscard]] MOER_INLINE float multiplier_of(int64_t expert) const {
    return multiplier ? *multiplier.at<float>(expert) : 1.0F;
  }
  [[nodiscard]] MOER_INLINE float bias_of(int64_t expert, int64_t output) const {
    return bias ? bias.number(expert, output) : 0.0F;
  }
};

// A parameter that the activation does not have is 0.
struct Activation {
  moer_activation kind;
  float limit;
  float up_limit;
  float alpha;
};

struct ExpertsBatch {
  int64_t tokens;             // T, at least 1
  int64_t width;              // W, which may be 0; T * W fits an i32
  int64_t hidden_size;        // H
  int64_t intermediate_size;  // I
  int32_t num_experts;        // L
  int64_t map_size;           // -1 without a map
  int64_t workers;            // of the call's pool; at least 1
  bool weights_on_input;
  Activation activation;
  Projection gate_proj, up_proj, down_proj;  // gate_proj may be absent; their formats may differ
  View hidden_states, ids, weights, expert_map, output;

  // A slot's expert, or kNoExpert if it is empty.
  [[nodiscard]] MOER_INLINE int32_t expert_of(int64_t token, int64_t slot) const {
    return local_expert(ids.integer(token, slot), expert_map, map_size, num_experts);
  }
};

}  // namespace moe_router::kit
