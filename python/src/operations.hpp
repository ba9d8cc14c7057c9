// What the binding knows of each operation beyond its rows.
#pragma once

#include <bit>

#include "borrowed.hpp"
#include "checks/call.hpp"
#include "request.hpp"

namespace moe_router::python {

// What an operation's own part in filling its arguments has to go by.
struct Filling {
  const moer_routing& routing;
  const Arrays& arrays;
  const Options& options;
  checks::Sizes& sizes;  // as the inputs fix them
  TokenShape& tokens;
  std::span<const nb::handle> extras;  // by kExtraInputs; invalid where absent
};

// It lives as long as its call. Each has `cost`: rough nanoseconds on one core, which decide
// whether the GIL is released and whether threads are worth waking.
template <class Args>
struct Binding;

struct BindingDefaults {
  static constexpr std::array<std::string_view, 0> kOptions{};
  // The inputs that are no rows of the contract.
  static constexpr std::array<std::string_view, 0> kExtraInputs{};

  // Sets the fields that are no rows, and the outputs' sizes that no input shows.
  static void complete(const auto& /*args*/, const Filling& /*filling*/) {}
  // Whether a call that may be declined is. The host can read its tensors, but has not checked
  // them.
  static bool declines(const auto& /*args*/, const Options& /*options*/) { return false; }
  // After a call whose tensors the host can read.
  static void check_values(const auto& /*args*/) {}
};

inline double product(const checks::Sizes& sizes, kit::Dim one, kit::Dim other) {
  return static_cast<double>(sizes[one]) * static_cast<double>(sizes[other]);
}

template <>
struct Binding<moer_logits_args> : BindingDefaults {
  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerProduct = 0.025;
    constexpr double kTokensPerWeightLoad = 4;
    if (sizes[kit::Dim::kHidden] == kit::kAnySize) return 0;
    return kPerProduct * product(sizes, kit::Dim::kLogits, kit::Dim::kHidden) *
           (static_cast<double>(sizes[kit::Dim::kTokens]) + kTokensPerWeightLoad);
  }
};

template <>
struct Binding<moer_route_args> : BindingDefaults {
  static constexpr std::array<std::string_view, 2> kOptions{"i64_ids", "if_finite"};

  static bool declines(const moer_route_args& args, const Options& options);

  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerLogit = 0.5;
    return kPerLogit * product(sizes, kit::Dim::kTokens, kit::Dim::kExperts) +
           Binding<moer_logits_args>::cost(sizes);
  }
};

template <>
struct Binding<moer_plan_args> : BindingDefaults {
  static constexpr std::array<std::string_view, 3> kOptions{"block_size", "num_experts",
                                                            "empty_slots"};

  static void complete(moer_plan_args& args, const Filling& filling);

  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerRow = 2;
    return kPerRow * static_cast<double>(sizes[kit::Dim::kRows]);
  }
};

struct RowsBinding : BindingDefaults {
  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerElement = 0.15;
    return kPerElement * product(sizes, kit::Dim::kRows, kit::Dim::kColumns);
  }
};

template <>
struct Binding<moer_permute_args> : RowsBinding {
  // C takes W as a number. The plan's slot_rows gives it, and shows whether T is the plan's.
  static constexpr std::array<std::string_view, 1> kExtraInputs{"slot_rows"};

  static void complete(moer_permute_args& args, const Filling& filling);
};

template <>
struct Binding<moer_combine_args> : RowsBinding {
  // C takes a missing row for an empty slot.
  static void check_values(const moer_combine_args& args);
};

template <class Args>
concept HasGate = requires(Args args) {
  args.gate_weight;
};

// The type of a new output, or 0 for that of the operation's first input.
template <class Args>
moer_dtype output_dtype(const kit::TensorRow<Args>& row, const Options& options) {
  if (row.dtypes == kit::kFloat) return 0;
  if (row.dtypes != kit::kIndex) return std::countr_zero(row.dtypes);
  return options.integer("i64_ids").value_or(0) != 0 ? MOER_I64 : MOER_I32;
}

// Gives visit(Args{}) for the operation of this name.
template <class Visit>
nb::object with_operation(std::string_view name, const Visit& visit) {
  nb::object result;
  const bool known = kit::any_operation([&]<class Args>(const Args& blank) {
    if (name == kit::Operation<Args>::kName) result = visit(blank);
    return result.is_valid();
  });
  if (!known) throw Error(MOER_UNSUPPORTED, "this release has no operation " + std::string(name));
  return result;
}

}  // namespace moe_router::python
