#include "cases/projection.hpp"

#include <algorithm>

#include "moe_router/kit/contract.hpp"
#include "moe_router/kit/error.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::conformance {
namespace {

using kit::list_text;

template <class Set>
void for_each_element(const Stack& stack, int64_t expert, Set set) {
  for (int64_t output = 0; output < stack.shape[1]; ++output) {
    for (int64_t input = 0; input < stack.shape[2]; ++input) {
      set(stack.index(expert, output, input));
    }
  }
}

// Any code but NaN, zeros and subnormals included.
uint64_t any_e4m3(Random& random) {
  const uint64_t code = random.bits() & 0xFF;
  return (code & 0x7F) == 0x7F ? code & 0x80 : code;
}

// The root mean square of random codes.
float spread_of(moer_dtype dtype) { return dtype == MOER_F8_E4M3 ? 100.0F : 4.0F; }

void fill_scales(Random& random, Stack& scales, int64_t expert, float about) {
  Tensor& memory = scales.memory;
  for_each_element(scales, expert, [&](int64_t index) {
    const int exponent = std::ilogb(about) + static_cast<int>(random.between(-1, 1));
    const uint64_t sign_and_mantissa = random.bits() & 0x87;
    if (memory.dtype == MOER_E8M0) return memory.set_bits(index, 0, 127 + exponent);
    if (memory.dtype == MOER_F8_E4M3) {
      return memory.set_bits(index, 0, sign_and_mantissa | std::clamp(7 + exponent, 0, 14) << 3);
    }
    const float scale = std::ldexp(1 + random.uniform(), exponent);
    memory.set_number(index, 0, sign_and_mantissa < 0x80 ? scale : -scale);
  });
}

}  // namespace

Stack Stack::strided(moer_dtype dtype, int32_t rank, Axes shape, Axes strides) {
  Stack stack{rank, shape, strides};
  int64_t elements = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t reach = (shape[axis] - 1) * std::abs(strides[axis]);
    elements += reach;
    if (strides[axis] < 0) stack.origin += reach;
  }
  stack.memory = Tensor::vector(dtype, elements);
  std::ranges::fill(stack.memory.bytes, 0xFF);
  return stack;
}

Stack Stack::dense(moer_dtype dtype, int32_t rank, Axes shape) {
  return strided(dtype, rank, shape, {shape[1] * shape[2], shape[2], 1});
}

moer_stack Stack::view(const void* data) const {
  if (!*this) return {};
  return {static_cast<const char*>(data) + origin * kit::size_of(memory.dtype),
          memory.dtype,
          rank,
          {shape[0], shape[1], shape[2]},
          {strides[0], strides[1], strides[2]}};
}

std::string Stack::describe() const {
  return kit::dtype_row(memory.dtype).name + list_text(std::span(shape).first(rank)) + " strides " +
         list_text(std::span(strides).first(rank));
}

int64_t Projection::inputs() const {
  return weight().shape[2] * kit::dtype_row(weight().memory.dtype).values;
}

std::string Projection::describe() const {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i]) continue;
    text.append(i == 0 ? "" : ", ").append(kit::kProjectionParts[i].name);
    text.append(" " + parts[i].describe());
  }
  return scales() ? text + ", block " + list_text(block) : text;
}

Projection dense_projection(const kit::WeightFormat& format, int64_t experts, int64_t outputs,
                            int64_t inputs) {
  Projection projection{.parts = {}, .block = {format.block_outputs, format.block_inputs}};
  projection.weight() = Stack::dense(
      format.dtype, 3, {experts, outputs, inputs / kit::dtype_row(format.dtype).values});
  if (format.scale_dtype != 0) {
    projection.scales() = Stack::dense(format.scale_dtype, 3,
                                       {experts, kit::divide_up(outputs, format.block_outputs),
                                        kit::divide_up(inputs, format.block_inputs)});
  }
  if (format.has_multiplier) projection.multiplier() = Stack::dense(MOER_F32, 1, {experts, 1, 1});
  return projection;
}

void fill_expert(Random& random, Projection& projection, int64_t expert) {
  Tensor& weight = projection.weight().memory;
  const bool is_float = kit::holds(kit::kFloat, weight.dtype);
  // What the values, the scales and the multiplier must still bring between them.
  float factor = 1 / std::sqrt(static_cast<float>(projection.inputs()));
  if (!is_float) factor /= spread_of(weight.dtype);
  if (Stack& multiplier = projection.multiplier()) {
    const float spread = random.power_of_two(-2, 2);
    const float value =
        factor * (is_float || projection.scales() ? spread : 1) * (1 + random.uniform());
    multiplier.memory.set_number(multiplier.index(expert), 0, value);
    factor /= value;
  }
  if (projection.scales()) fill_scales(random, projection.scales(), expert, factor);
  for_each_element(projection.weight(), expert, [&](int64_t index) {
    if (is_float) return weight.set_number(index, 0, factor * random.normal());
    weight.set_bits(index, 0, weight.dtype == MOER_F8_E4M3 ? any_e4m3(random) : random.bits());
  });
  if (Stack& bias = projection.bias()) {
    for_each_element(bias, expert,
                     [&](int64_t index) { bias.memory.set_number(index, 0, random.normal()); });
  }
}

}  // namespace moe_router::conformance
