// What the binding knows of each operation beyond its rows: its options, the outputs' types, what
// a call costs, and the C functions.
#pragma once

#include <bit>

#include "moe_router/kit/check.hpp"
#include "request.hpp"

namespace moe_router::python {

// The integer arguments of all operations.
struct Options {
  int64_t i64_ids = 0;
};

inline Options parse_options(nb::handle dict) {
  static constexpr std::array<std::pair<std::string_view, int64_t Options::*>, 1> kNames{{
      {"i64_ids", &Options::i64_ids},
  }};
  Options options;
  for_each_item(dict, [&](std::string_view name, nb::handle value) {
    const auto* found = std::ranges::find(kNames, name, [](const auto& row) { return row.first; });
    if (found == kNames.end()) {
      throw Error(MOER_UNSUPPORTED, "this release has no option " + std::string(name));
    }
    options.*found->second = nb::cast<int64_t>(value);
  });
  return options;
}

template <class Args>
struct Binding;

// Costs are rough nanoseconds on one core. They decide only whether the GIL is released and
// whether threads are worth waking.
inline double gate_cost(const moer_tensor* hidden_states, const moer_routing& routing) {
  constexpr double kPerProduct = 0.025;
  constexpr double kTokensPerWeightLoad = 4;
  if (hidden_states == nullptr) return 0;
  return kPerProduct * routing.num_experts * static_cast<double>(hidden_states->shape[1]) *
         (static_cast<double>(hidden_states->shape[0]) + kTokensPerWeightLoad);
}

template <>
struct Binding<moer_route_args> {
  using Args = moer_route_args;
  static constexpr std::string_view kName = "route";
  static constexpr auto kRun = moer_route;

  static double cost(const Args& args, const moer_routing& routing) {
    constexpr double kPerLogit = 0.5;
    return kPerLogit * routing.num_experts * static_cast<double>(args.ids->shape[0]) +
           gate_cost(args.hidden_states, routing);
  }
  static moer_workspace_args workspace(const Router& router, const Args& args) {
    return router.workspace(args.ids->shape[0], args.gate, args.pool);
  }
};

// The type of a new output.
template <class Args>
moer_dtype output_dtype(const kit::TensorRow<Args>& row, const Options& options) {
  if (row.dtypes == kit::kIndex) return options.i64_ids != 0 ? MOER_I64 : MOER_I32;
  return std::countr_zero(row.dtypes);
}

// Calls visit(Args{}) for each operation, until one returns true.
template <class Visit>
bool any_operation(const Visit& visit) {
  return visit(moer_route_args{});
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
