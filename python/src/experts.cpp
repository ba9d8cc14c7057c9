#include "experts.hpp"

namespace moe_router::python {
namespace {

using Experts = Binding<moer_experts_args>;

enum Projection : size_t { kGate, kUp, kDown };
constexpr size_t kParts = kit::kProjectionParts.size();
constexpr size_t kOptionsEach = 3;

// The row of `rows` that a text option names, or NULL without the option.
template <class Rows>
const typename Rows::value_type* chosen(const Options& options, const char* name,
                                        const Rows& rows) {
  const nb::handle value = options.find(name);
  if (!value.is_valid()) return nullptr;
  const std::string_view text = nb::isinstance<nb::str>(value) ? text_of(value) : "";
  std::string wanted;
  for (const auto& row : rows) {
    if (text == row.name) return &row;
  }
  for (const auto& row : rows) wanted.append(wanted.empty() ? "" : ", ").append(row.name);
  refuse(name, std::string("is ") + nb::repr(value).c_str() + ", wanted one of " + wanted);
}

// To C, 0 means absent.
float parameter(const Options& options, const char* name) {
  const nb::handle value = options.find(name);
  if (!value.is_valid()) return 0;
  float number = 0;
  if (!nb::try_cast(value, number)) refuse_type(name, value, "a number");
  if (number == 0) refuse(name, "is " + str_of(value) + ", wanted a number above 0, or None");
  return number;
}

moer_stack borrow(const Arrays& arrays, nb::handle array, const char* name) {
  const Layout layout = layout_of(arrays, array, name);
  if (layout.dtype == 0) {
    refuse(name, "has type " + str_of(array.attr("dtype")) + ", which no weight format uses");
  }
  if (layout.shape.empty() || layout.shape.size() > 3) {
    refuse(name, "has shape " + layout.shape.text() +
                     ", wanted [L, N, K] for a weight or its scales, [L, N] for a bias, and [L] "
                     "for a multiplier");
  }
  if (!layout.native) {
    refuse(name,
           "has a layout that can't be read in place: it is unaligned, byte-swapped or lazily "
           "negated. Weights are never copied");
  }
  moer_stack stack{layout.data, layout.dtype, static_cast<int32_t>(layout.shape.size()), {}, {}};
  std::ranges::copy(layout.shape, stack.shape);
  std::ranges::copy(layout.strides, stack.strides);
  return stack;
}

// Bytes hold what `packed` says.
void name_bytes(const Options& options, const char* option, const char* name, moer_stack& weight) {
  static constexpr std::array kPacked{kit::dtype_row(MOER_FP4X2), kit::dtype_row(MOER_INT4X2)};
  const kit::DtypeRow* packed = chosen(options, option, kPacked);
  if (weight.dtype == kUint8 || weight.dtype == kInt8) {
    if (packed == nullptr) refuse(name, "holds bytes, so it needs packed='fp4' or 'int4'");
    weight.dtype = packed->dtype;
  } else if (packed != nullptr && packed->dtype != weight.dtype) {
    refuse(option, std::string("is '") + packed->name + "', but the weight has type " +
                       kit::dtype_row(weight.dtype).name + ", wanted uint8 or int8");
  }
}

moer_projection borrow(Projection which, const Filling& filling) {
  const auto input = [&](size_t part) {
    return Experts::kExtraInputs[which * kParts + part].data();
  };
  const auto option = [&](size_t at) {
    return Experts::kOptions[which * kOptionsEach + at].data();
  };
  const auto arrays = filling.extras.subspan(which * kParts, kParts);
  required(input(0), arrays[0]);

  auto projection = sized<moer_projection>();
  for (size_t part = 0; part < kParts; ++part) {
    if (!arrays[part].is_valid()) continue;
    moer_stack& stack = projection.*kit::kProjectionParts[part].member;
    stack = borrow(filling.arrays, arrays[part], input(part));
    if (&stack == &projection.weight) name_bytes(filling.options, option(0), input(0), stack);
    if (&stack == &projection.scales && stack.dtype == kUint8) stack.dtype = MOER_E8M0;
    if (stack.dtype < 0) {
      refuse(input(part), "has type " + str_of(arrays[part].attr("dtype")) +
                              ", wanted a float type, or for E8M0 scales uint8");
    }
  }
  projection.block[0] = filling.options.integer(option(1)).value_or(0);
  projection.block[1] = filling.options.integer(option(2)).value_or(0);
  if (filling.options.integer("transposed").value_or(0) != 0) {
    std::swap(projection.weight.shape[1], projection.weight.shape[2]);
    std::swap(projection.weight.strides[1], projection.weight.strides[2]);
  }
  return projection;
}

// Gives the gate's half of a fused projection, and leaves the other half in `up`.
moer_projection split_gate(moer_projection& up, bool interleaved) {
  moer_projection gate = up;
  const int64_t outputs = up.weight.shape[1];
  const auto halve = [&](moer_stack moer_projection::*member, const char* name, int64_t block) {
    moer_stack& stack = up.*member;
    if (stack.rank == 0) return;
    if (block < 1 || outputs % (2 * block) != 0 || stack.shape[1] != outputs / block ||
        (interleaved && block != 1)) {
      refuse(name, "has " + std::to_string(stack.shape[1]) + " entries for " +
                       std::to_string(outputs) + " outputs, which do not part into gate and up");
    }
    stack.shape[1] /= 2;
    const int64_t offset = (interleaved ? 1 : stack.shape[1]) * stack.strides[1];
    if (interleaved) stack.strides[1] *= 2;
    gate.*member = stack;
    if (stack.data == nullptr) return;  // a traced tensor
    stack.data = static_cast<const char*>(stack.data) + offset * kit::size_of(stack.dtype);
  };
  halve(&moer_projection::weight, "up_proj.weight", 1);
  halve(&moer_projection::bias, "up_proj.bias", 1);
  if (up.block[0] < outputs) halve(&moer_projection::scales, "up_proj.scales", up.block[0]);
  return gate;
}

}  // namespace

void Experts::complete(moer_experts_args& args, const Filling& filling) {
  struct Fusion {
    const char* name;
    bool interleaved;
  };
  static constexpr std::array kFusions{Fusion{"concatenated", false}, Fusion{"interleaved", true}};
  const Options& options = filling.options;
  args.up_proj = &(projections_[kUp] = borrow(kUp, filling));
  args.down_proj = &(projections_[kDown] = borrow(kDown, filling));
  const Fusion* fusion = chosen(options, "fused", kFusions);
  if (std::ranges::any_of(filling.extras.first(kParts), &nb::handle::is_valid)) {
    if (fusion != nullptr) refuse("gate_proj", "is given, but up_proj holds the gate too");
    args.gate_proj = &(projections_[kGate] = borrow(kGate, filling));
  } else if (fusion != nullptr) {
    args.gate_proj = &(projections_[kGate] = split_gate(projections_[kUp], fusion->interleaved));
  }
  const kit::ActivationRow* activation = chosen(options, "activation", kit::kActivations);
  args.activation = activation != nullptr ? activation->activation : MOER_ACTIVATION_SILU;
  args.limit = parameter(options, "limit");
  args.up_limit = parameter(options, "up_limit");
  args.alpha = parameter(options, "alpha");
  args.weights_on_input = options.integer("weights_on_input").value_or(0);
}

double Experts::cost(const checks::Sizes& sizes) const {
  constexpr double kPerWeightRead = 0.1;
  constexpr double kPerProduct = 0.01;
  const moer_stack& up = projections_[kUp].weight;
  const double weights =
      3 * static_cast<double>(up.shape[1]) * static_cast<double>(sizes[kit::Dim::kColumns]);
  const double slots = product(sizes, kit::Dim::kTokens, kit::Dim::kWidth);
  return weights *
         (kPerWeightRead * std::min(slots, static_cast<double>(up.shape[0])) + kPerProduct * slots);
}

}  // namespace moe_router::python
