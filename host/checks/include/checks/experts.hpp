// The rules of `experts`: its projections' types, shapes, blocks and layouts, and its activation.
#pragma once

#include <cmath>
#include <sstream>

#include "checks/rules.hpp"
#include "moe_router/kit/experts_tables.hpp"

namespace moe_router::checks {

// Such as "up_proj.scales". It is spelled out only for a refusal.
struct StackName {
  const char* projection;
  const char* part;

  [[nodiscard]] std::string text() const { return std::string(projection) + "." + part; }
  [[noreturn, gnu::cold]] void refuse(const std::string& reason) const {
    refuse_tensor(text().c_str(), reason);
  }
};

inline bool is_given(const moer_stack& stack) {
  return stack.rank != 0 || stack.dtype != 0 || stack.data != nullptr;
}

inline void check_stack(StackName name, const moer_stack& stack, Dtypes dtypes,
                        std::initializer_list<Extent> shape) {
  if (!holds(dtypes, stack.dtype)) refuse_dtype(name.text().c_str(), stack.dtype, dtypes);
  const auto fits = [](Extent wanted, int64_t size) {
    return wanted.size == kAnySize || wanted.size == size;
  };
  if (stack.rank != std::ssize(shape) ||
      !std::equal(shape.begin(), shape.end(), stack.shape, fits)) {
    refuse_shape(name.text().c_str(), stack.rank, stack.shape, shape);
  }
}

inline void check_layout(StackName name, const moer_stack& weight) {
  if (weight.strides[2] == 1 || weight.shape[2] == 1) return;
  const bool is_float = holds(kFloat, weight.dtype);
  if (is_float && (weight.strides[1] == 1 || weight.strides[1] == 2 || weight.shape[1] == 1))
    return;
  name.refuse("layout has strides " + list_text(weight.strides) +
              ", wanted a stride of 1 along the inputs, K" +
              (is_float ? ", or of 1 or 2 along the outputs, N (transposed)"
                        : ": a quantized weight can't be transposed") +
              ". Weights are read in place, and never copied");
}

inline void check_scales(const char* name, const moer_projection& projection) {
  const moer_stack& weight = projection.weight;
  const auto [outputs, inputs] = projection.block;
  const StackName block{name, "block"};
  if (!is_given(projection.scales)) {
    if (outputs != 0 || inputs != 0) block.refuse("is given, but scales is not");
    return;
  }
  const StackName scales{name, "scales"};
  if (!holds(kQuantized, weight.dtype)) {
    scales.refuse(std::string("is given, but a weight of type ") + dtype_row(weight.dtype).name +
                  " has none");
  }
  const int64_t all_inputs = weight.shape[2] * dtype_row(weight.dtype).values;
  if (outputs < 1 || inputs < 1 || (inputs % kBlockInputsUnit != 0 && inputs < all_inputs)) {
    block.refuse("is " + list_text(projection.block) +
                 ", wanted [n, k] with n at least 1, and k a multiple of 16 or at least K, " +
                 std::to_string(all_inputs));
  }
  // In this form a huge block does not overflow.
  check_stack(scales, projection.scales, kScaleTypes,
              {{"L", weight.shape[0]},
               {"N / block n", (weight.shape[1] - 1) / outputs + 1},
               {"K / block k", (all_inputs - 1) / inputs + 1}});
}

// `inputs` is a known size. The two others may be open, and are then held to their limits.
inline void check_projection(const char* name, const moer_projection& projection, Extent experts,
                             Extent outputs, Extent inputs) {
  const moer_stack& weight = projection.weight;
  const StackName weight_name{name, "weight"};
  if (holds(kQuantized, weight.dtype) && dtype_row(weight.dtype).values == 2) {
    if (inputs.size % 2 != 0) {
      weight_name.refuse(std::string("has two values in a byte, but its ") + inputs.letter +
                         " is " + std::to_string(inputs.size) + ", wanted an even number");
    }
    inputs = {*inputs.letter == 'H' ? "H / 2" : "I / 2", inputs.size / 2};
  }
  check_stack(weight_name, weight, kFloat | kQuantized, {experts, outputs, inputs});
  if (experts.size == kAnySize) {
    check_range("up_proj.weight: the number of experts, L,", weight.shape[0], 1,
                MOER_MAX_PLAN_EXPERTS);
    check_range("up_proj.weight: I", weight.shape[1], 1, MOER_MAX_FEATURES);
  }
  experts.size = weight.shape[0];
  outputs.size = weight.shape[1];
  check_layout(weight_name, weight);
  check_scales(name, projection);
  if (is_given(projection.bias)) {
    check_stack({name, "bias"}, projection.bias, kFloat, {experts, outputs});
  }
  if (is_given(projection.multiplier)) {
    check_stack({name, "multiplier"}, projection.multiplier, only(MOER_F32), {experts});
  }
}

inline void check_parameter(const char* name, float value, Takes takes, const char* activation) {
  const bool given = value != 0;
  const bool usable = value > 0 && std::isfinite(value);
  if (given ? usable && takes != Takes::kNo : takes != Takes::kRequired) return;
  std::ostringstream text;
  text.imbue(std::locale::classic());
  if (!given) {
    text << "activation " << activation << " needs " << name << ", a number above 0";
  } else if (takes == Takes::kNo) {
    text << name << " is " << value << ", but activation " << activation << " does not use it";
  } else {
    text << name << " is " << value << ", wanted a finite number above 0";
  }
  refuse_call(text.str());
}

inline void check_activation(const moer_experts_args& args) {
  check_range("activation", args.activation, kActivations.front().activation,
              kActivations.back().activation);
  const ActivationRow& row = activation_row(args.activation);
  if (row.needs_gate && args.gate_proj == nullptr) {
    refuse_call(std::string("activation ") + row.name + " needs gate_proj");
  }
  check_parameter("limit", args.limit, row.limit, row.name);
  check_parameter("up_limit", args.up_limit, row.up_limit, row.name);
  check_parameter("alpha", args.alpha, row.alpha, row.name);
}

inline void check_after_tensors(const moer_experts_args& args, const Sizes& sizes) {
  count_slots(sizes[Dim::kTokens], sizes[Dim::kWidth]);
  check_same_type("output", *args.output, *args.hidden_states);
  const Extent hidden{"H", sizes[Dim::kColumns]};
  check_range("hidden_states: H", hidden.size, 1, MOER_MAX_FEATURES);
  if (args.up_proj == nullptr) refuse_null("up_proj");
  if (args.down_proj == nullptr) refuse_null("down_proj");
  check_projection("up_proj", *args.up_proj, {"L"}, {"I"}, hidden);
  const Extent experts{"L", args.up_proj->weight.shape[0]};
  const Extent intermediate{"I", args.up_proj->weight.shape[1]};
  if (args.gate_proj != nullptr) {
    check_projection("gate_proj", *args.gate_proj, experts, intermediate, hidden);
  }
  check_projection("down_proj", *args.down_proj, experts, hidden, intermediate);
  check_activation(args);
  check_range("weights_on_input", args.weights_on_input, 0, 1);
}

}  // namespace moe_router::checks
