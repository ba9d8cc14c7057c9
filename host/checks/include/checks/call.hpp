// Checks a call's types, shapes and combination of tensors against the rows. The host runs these
// checks and adds those on memory; a tracer, whose tensors have no memory, runs them alone.
#pragma once

#include "checks/experts.hpp"
#include "checks/rules.hpp"

namespace moe_router::checks {

namespace detail {

// Whether the call has the tensor that entry `kWhich` of a row's `needs` or `excludes` names.
template <class At, auto kNames, size_t kWhich, class Args>
MOER_CHECK bool has_related(const Args& args) {
  constexpr std::string_view kName = (At::kRow.*kNames)[kWhich];
  if constexpr (kName.empty()) {
    return false;
  } else {
    constexpr auto kMember = find_row<Args>(kName)->member;
    return args.*kMember != nullptr;
  }
}

template <class At, auto kNames, class Args>
MOER_CHECK bool has_any_related(const Args& args) {
  return has_related<At, kNames, 0>(args) || has_related<At, kNames, 1>(args);
}

template <class At, class Args>
MOER_CHECK void check_relations(const Args& args) {
  using Row = TensorRow<Args>;
  constexpr const Row& kRow = At::kRow;
  if (has_any_related<At, &Row::excludes>(args)) {
    refuse_both(kRow.name, kRow.excluded_as.empty() ? kRow.excludes[0] : kRow.excluded_as);
  }
  if (!kRow.needs[0].empty() && !has_any_related<At, &Row::needs>(args)) {
    refuse_alone(kRow.name, kRow.needs);
  }
}

template <class At, class Args>
MOER_CHECK void check_shape(const Args& args, const moer_tensor& tensor, Sizes& sizes) {
  constexpr const TensorRow<Args>& kRow = At::kRow;
  if constexpr (!kRow.stacked_by.empty()) {
    constexpr auto kIndexTensor = find_row<Args>(kRow.stacked_by)->member;
    if (args.*kIndexTensor != nullptr) [[unlikely]] {
      return sizes.check(kRow.name, tensor, kRow.dtypes, Dim::kBiasRows, kRow.rows);
    }
  }
  sizes.check(kRow.name, tensor, kRow.dtypes, kRow.rows, kRow.columns);
}

}  // namespace detail

// What check_call does beside the checks on shapes.
struct NoMemory {
  // Comes before a tensor is read. False ends the check.
  static constexpr bool admit(const moer_tensor& /*tensor*/, moer_uses /*use*/) { return true; }
  // Comes once its type and shape are right.
  template <class Row>
  static constexpr void accept(const Row& /*row*/, const moer_tensor& /*tensor*/) {}
};

// Throws at the first fault, and returns false if `memory` ends the check. With a prepared gate,
// `sizes` brings its H.
template <class Args, class Memory>
[[nodiscard]] MOER_CHECK bool check_call(const moer_routing& routing, const Args& args,
                                         Sizes& sizes, Memory&& memory) {
  check_before_tensors(routing, args, sizes);
  const bool whole = all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    using At = decltype(at);
    constexpr const TensorRow<Args>& kRow = At::kRow;
    const moer_tensor* tensor = args.*kRow.member;
    if (__builtin_expect(tensor == nullptr, kRow.use != 0)) {
      if (kRow.required) refuse_null(kRow.name);
      return true;
    }
    detail::check_relations<At>(args);
    if (!memory.admit(*tensor, kRow.use)) return false;
    detail::check_shape<At>(args, *tensor, sizes);
    memory.accept(kRow, *tensor);
    return true;
  });
  if (whole) check_after_tensors(args, sizes);
  return whole;
}

// Every check but those on addresses and strides. `hidden` is a prepared gate's H.
template <class Args>
Sizes check_shapes(const moer_routing& routing, const Args& args, int64_t hidden = kAnySize) {
  Sizes sizes(routing);
  sizes.fix(Dim::kHidden, hidden);
  static_cast<void>(check_call(routing, args, sizes, NoMemory{}));
  return sizes;
}

}  // namespace moe_router::checks
