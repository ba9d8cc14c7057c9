// What the binding knows of each operation beyond its rows: its options, the outputs' types, what
// a call costs, and the C functions.
#pragma once

#include <bit>

#include "borrowed.hpp"
#include "checks/call.hpp"
#include "request.hpp"

namespace moe_router::python {

// The integer arguments of all operations.
struct Options {
  std::optional<int64_t> i64_ids, block_size, num_experts, empty_slots;
};

Options parse_options(nb::handle dict);

// What an operation's own part in filling its arguments has to go by.
struct Filling {
  const moer_routing& routing;
  const Options& options;
  checks::Sizes& sizes;      // as the inputs fix them
  const moer_tensor* extra;  // the input that kExtraInput names
};

// Each operation has:
//   kName, kRun  its name in Python, and its C function
//   complete     sets the fields that are no tensors, and the outputs' sizes that no input shows
//   cost         rough nanoseconds on one core, which decide whether the GIL is released and
//                whether threads are worth waking
//   workspace    if it takes one
template <class Args>
struct Binding;

struct Workspace {
  uint64_t size;
  uint64_t alignment;
};

inline double product(const checks::Sizes& sizes, kit::Dim one, kit::Dim other) {
  return static_cast<double>(sizes[one]) * static_cast<double>(sizes[other]);
}

struct GateBinding {
  template <class Args>
  static void complete(Args& /*args*/, const Filling& /*filling*/) {}

  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerProduct = 0.025;
    constexpr double kTokensPerWeightLoad = 4;
    if (sizes[kit::Dim::kHidden] == kit::kAnySize) return 0;
    return kPerProduct * product(sizes, kit::Dim::kLogits, kit::Dim::kHidden) *
           (static_cast<double>(sizes[kit::Dim::kTokens]) + kTokensPerWeightLoad);
  }

  template <class Args>
  static Workspace workspace(const Router& router, const Args& args, const checks::Sizes& sizes) {
    const auto wanted =
        router.workspace(sizes[kit::Dim::kTokens], args.gate, args.pool, args.gate_weight);
    return {wanted.size, wanted.alignment};
  }
};

template <>
struct Binding<moer_logits_args> : GateBinding {
  static constexpr std::string_view kName = "logits";
  static constexpr auto kRun = moer_logits;
};

template <>
struct Binding<moer_route_args> : GateBinding {
  static constexpr std::string_view kName = "route";
  static constexpr auto kRun = moer_route;

  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerLogit = 0.5;
    return kPerLogit * product(sizes, kit::Dim::kTokens, kit::Dim::kExperts) +
           GateBinding::cost(sizes);
  }
};

template <>
struct Binding<moer_plan_args> {
  static constexpr std::string_view kName = "plan";
  static constexpr auto kRun = moer_plan;

  static void complete(moer_plan_args& args, const Filling& filling);

  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerRow = 2;
    return kPerRow * static_cast<double>(sizes[kit::Dim::kRows]);
  }

  static Workspace workspace(const Router& router, const moer_plan_args& args,
                             const checks::Sizes& sizes) {
    const auto wanted =
        router.plan_sizes(sizes[kit::Dim::kTokens] * sizes[kit::Dim::kWidth], args.block_size,
                          args.num_experts, args.empty_slots, args.pool);
    return {wanted.workspace_size, wanted.workspace_alignment};
  }
};

struct RowsBinding {
  static double cost(const checks::Sizes& sizes) {
    constexpr double kPerElement = 0.15;
    return kPerElement * product(sizes, kit::Dim::kRows, kit::Dim::kColumns);
  }
};

template <>
struct Binding<moer_permute_args> : RowsBinding {
  static constexpr std::string_view kName = "permute";
  static constexpr auto kRun = moer_permute;
  // C takes W as a number. The plan's slot_rows gives it, and shows whether T is the plan's.
  static constexpr Wanted kExtraInput{.name = "slot_rows", .is_matrix = true, .per_token = true};

  static void complete(moer_permute_args& args, const Filling& filling);
};

template <>
struct Binding<moer_combine_args> : RowsBinding {
  static constexpr std::string_view kName = "combine";
  static constexpr auto kRun = moer_combine;

  static void complete(moer_combine_args& /*args*/, const Filling& /*filling*/) {}
  // C takes a missing row for an empty slot. Where the host can read the plan, that is refused.
  static void check_values(const moer_combine_args& args);
};

template <class Args>
concept HasGate = requires(Args args) {
  args.gate_weight;
};
template <class Args>
concept HasExtraInput = requires {
  Binding<Args>::kExtraInput;
};

// The type of a new output, or 0 for that of the operation's first input.
template <class Args>
moer_dtype output_dtype(const kit::TensorRow<Args>& row, const Options& options) {
  if (row.dtypes == kit::kFloat) return 0;
  if (row.dtypes == kit::kIndex) return options.i64_ids.value_or(0) != 0 ? MOER_I64 : MOER_I32;
  return std::countr_zero(row.dtypes);
}

// Calls visit(Args{}) for each operation, until one returns true.
template <class Visit>
bool any_operation(const Visit& visit) {
  return visit(moer_route_args{}) || visit(moer_plan_args{}) || visit(moer_permute_args{}) ||
         visit(moer_combine_args{}) || visit(moer_logits_args{});
}

// Gives visit(Args{}) for the operation of this name.
template <class Visit>
nb::object with_operation(std::string_view name, const Visit& visit) {
  nb::object result;
  const bool known = any_operation([&]<class Args>(const Args& blank) {
    if (name == Binding<Args>::kName) result = visit(blank);
    return result.is_valid();
  });
  if (!known) throw Error(MOER_UNSUPPORTED, "this release has no operation " + std::string(name));
  return result;
}

}  // namespace moe_router::python
