// Checks a call's types, shapes and combination of tensors against the rows. The host runs these
// checks and adds those on memory; a tracer, whose tensors have no memory, runs them alone.
#pragma once

#include "moe_router/kit/contract.hpp"
#include "moe_router/kit/refusals.hpp"

#define MOER_CHECK inline MOER_ROW_VISITOR

namespace moe_router::kit {

// The size of each dimension in one call.
class Sizes {
 public:
  MOER_CHECK explicit Sizes(const moer_routing& routing) : routing_(routing) {
    fixed_.fill(kAnySize);
  }

  // kAnySize until something fixes it.
  [[nodiscard]] MOER_CHECK int64_t operator[](Dim dim) const {
    return dim < Dim::kTokens ? extent(dim, routing_) : fixed_[at(dim)];
  }
  MOER_CHECK void fix(Dim dim, int64_t size) {
    if (dim >= Dim::kTokens) fixed_[at(dim)] = size;
  }

  // Checks a tensor's type and shape, and takes from it the sizes that were still open.
  MOER_CHECK void check(const char* name, const moer_tensor& tensor, Dtypes dtypes, Dim rows,
                        Dim columns = Dim::kNone) {
    if (!holds(dtypes, tensor.dtype)) refuse_dtype(name, tensor.dtype, dtypes);
    const bool matrix = columns != Dim::kNone;
    if (tensor.rank != (matrix ? 2 : 1) || !fits(tensor.shape[0], rows) ||
        (matrix && !fits(tensor.shape[1], columns))) {
      refuse_shape(name, tensor, wanted(rows), wanted(columns));
    }
    fix(rows, tensor.shape[0]);
    if (matrix) fix(columns, tensor.shape[1]);
  }

 private:
  static constexpr size_t at(Dim dim) {
    return static_cast<size_t>(dim) - static_cast<size_t>(Dim::kTokens);
  }
  [[nodiscard]] MOER_CHECK bool fits(int64_t size, Dim dim) const {
    const int64_t known = (*this)[dim];
    return dim >= Dim::kTokens && known == kAnySize ? size >= 0 : size == known;
  }
  [[nodiscard]] MOER_CHECK Extent wanted(Dim dim) const {
    const int64_t size = (*this)[dim];
    return {dim == Dim::kHidden && size != kAnySize ? "gate_weight's H" : letter(dim), size};
  }

  const moer_routing& routing_;
  std::array<int64_t, static_cast<size_t>(Dim::kCount) - static_cast<size_t>(Dim::kTokens)> fixed_;
};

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

// The rules that involve a setting or a field that is no tensor.
MOER_CHECK void check_rules(const moer_routing& routing, const moer_route_args& args) {
  if (args.logits != nullptr) [[likely]] {
    if (args.hidden_states == nullptr && args.gate != nullptr) refuse_both("logits", "gate");
  } else if (args.hidden_states == nullptr) {
    refuse_call("the call has neither logits nor hidden_states");
  } else if (args.gate == nullptr) {
    refuse_call("hidden_states needs a gate, prepared from gate_weight");
  }
  if (args.correction_bias != nullptr) {
    if (routing.use_correction_bias == 0) {
      refuse_call("correction_bias is given, but use_correction_bias is false");
    }
  } else if (routing.use_correction_bias != 0 && args.forced_ids == nullptr &&
             args.token_ids == nullptr && args.token_to_experts == nullptr) {
    refuse_call("correction_bias is missing, but use_correction_bias is true");
  }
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
  detail::check_rules(routing, args);
  return all_rows<Args>([&](auto at) MOER_ROW_VISITOR {
    using At = decltype(at);
    constexpr const TensorRow<Args>& kRow = At::kRow;
    const moer_tensor* tensor = args.*kRow.member;
    if (__builtin_expect(tensor == nullptr, kRow.use != 0)) {
      if (kRow.required) refuse_null(kRow.name);
      return true;
    }
    detail::check_relations<At>(args);
    if (!memory.admit(*tensor, kRow.use)) return false;
    sizes.check(kRow.name, *tensor, kRow.dtypes, kRow.rows, kRow.columns);
    memory.accept(kRow, *tensor);
    return true;
  });
}

// Every check but those on addresses and strides. `hidden` is a prepared gate's H.
template <class Args>
Sizes check_shapes(const moer_routing& routing, const Args& args, int64_t hidden = kAnySize) {
  Sizes sizes(routing);
  sizes.fix(Dim::kHidden, hidden);
  static_cast<void>(check_call(routing, args, sizes, NoMemory{}));
  return sizes;
}

}  // namespace moe_router::kit

#undef MOER_CHECK
