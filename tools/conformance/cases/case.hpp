// One call to a router: its settings, its inputs, and its outputs before the call.
#pragma once

#include <array>
#include <string>

#include "cases/projection.hpp"
#include "moe_router/kit/served.hpp"

namespace moe_router::conformance {

template <class Args>
inline constexpr const auto& kRows = kit::Operation<Args>::kTensors;

// One of an operation's rows. A name that the contract lacks does not compile.
template <class Args>
class RowOf {
 public:
  consteval RowOf(const char* name) {
    while (std::string_view(name) != kRows<Args>.at(index_).name) ++index_;
  }
  // `row` is an element of kRows.
  RowOf(const kit::TensorRow<Args>& row) : index_(&row - kRows<Args>.data()) {}

  [[nodiscard]] size_t index() const { return index_; }
  const kit::TensorRow<Args>* operator->() const { return &kRows<Args>[index_]; }

 private:
  size_t index_ = 0;
};

// The first output that every call has; null if there is none. If it is empty, so are the others.
template <class Args>
constexpr const kit::TensorRow<Args>* main_output() {
  for (const auto& row : kRows<Args>) {
    if (row.required && row.is_written()) return &row;
  }
  return nullptr;
}

template <class Args>
constexpr bool allows(moer_uses uses) {
  return (kit::Operation<Args>::kUse & ~uses) == 0;
}

// A tensor for each row, absent until it is set: tensors["logits"], or tensors[row].
template <class Args>
class Tensors {
 public:
  Tensor& operator[](RowOf<Args> row) { return tensors_[row.index()]; }
  const Tensor& operator[](RowOf<Args> row) const { return tensors_[row.index()]; }
  bool operator==(const Tensors&) const = default;

 private:
  std::array<Tensor, kRows<Args>.size()> tensors_;
};

// How gate_weight and gate_bias reach the backend.
enum class GateForm {
  kPrepared,
  kRefreshed,  // prepared from zeros first
  kInPlace,
};

template <class Args>
struct CaseOf {
  uint64_t seed = 0;
  moer_routing routing{};
  Tensors<Args> in = {};
  Tensors<Args> out = {};                    // canaries, and in expert_load the counts so far
  Args fields{};                             // those that are no tensors, such as block_size
  std::vector<Projection> projections = {};  // in the order of the operation's kProjections
  bool exact_gate = false;
  GateForm gate_form = GateForm::kPrepared;
  int64_t spare_tokens = 0;  // the workspace is asked for this many more rows, which must serve too

  // The dimension's size in this case's tensors; 0 if none has it.
  [[nodiscard]] int64_t size_of(kit::Dim dim) const;
  [[nodiscard]] int64_t tokens() const { return size_of(kit::Dim::kTokens); }
  // The `uses` that allow this call.
  [[nodiscard]] moer_uses uses() const;
  // Whether the call itself passes the row's tensor, which it does not for a prepared gate.
  [[nodiscard]] bool passes(RowOf<Args> row) const;
  [[nodiscard]] const Tensor& tensor(RowOf<Args> row) const {
    return row->is_written() ? out[row] : in[row];
  }
  // The seed, the settings and the tensors, on three lines.
  [[nodiscard]] std::string describe() const;
};

using Case = CaseOf<moer_route_args>;
using Inputs = Tensors<moer_route_args>;
using Outputs = Tensors<moer_route_args>;
using LogitsCase = CaseOf<moer_logits_args>;
using PlanCase = CaseOf<moer_plan_args>;
using PermuteCase = CaseOf<moer_permute_args>;
using CombineCase = CaseOf<moer_combine_args>;
using ExpertsCase = CaseOf<moer_experts_args>;
using Plan = Tensors<moer_plan_args>;

// The operation's name, and the case's settings and fields.
#define MOER_DECLARE_HEADING(name) std::string heading(const CaseOf<moer_##name##_args>& test);
MOER_FOR_EACH_OPERATION(MOER_DECLARE_HEADING)
#undef MOER_DECLARE_HEADING

// The gate alone, from a case that has one and logits_out.
LogitsCase logits_case(Case test);

// The settings that differ from their defaults.
std::string describe_settings(const moer_routing& routing);

// With the digits that tell any two floats apart.
std::string to_text(double number);

}  // namespace moe_router::conformance
