// Fills an operation's argument struct from a request, by the contract's rows. Real and traced
// calls both come through here.
#pragma once

#include "borrowed.hpp"
#include "gil.hpp"
#include "operations.hpp"

namespace moe_router::python {

template <class Args>
class Call {
  static constexpr const auto& kRows = kit::Operation<Args>::kTensors;

 public:
  explicit Call(const Request& request)
      : gate_(request.gate), options_(parse_options(request.options)) {
    for_each_item(request.inputs, [&](std::string_view name, nb::handle array) {
      if (name == "gate_weight" || name == "gate_bias") {
        if (!array.is_none()) given(name == "gate_weight" ? kGateWeight : kGateBias, array);
        return;
      }
      const size_t at = find(name, kit::Role::kOutput);
      if (!array.is_none()) given(at, array);
    });
    const size_t inputs = count_;
    for_each_item(request.outputs, [&](std::string_view name, nb::handle buffer) {
      const size_t at = find(name, kit::Role::kInput);
      if (by_row_[at].is_valid()) refuse(kRows[at].name, "is both given and named in emit");
      outputs_.at(output_count_++) = at;
      if (!buffer.is_none()) given(at, buffer);
    });
    first_buffer_ = inputs;
  }

  // Every array that the caller gave, and those of them that are outputs' buffers.
  [[nodiscard]] std::span<const nb::handle> arrays() const { return {arrays_.data(), count_}; }
  [[nodiscard]] std::span<const nb::handle> buffers() const {
    return arrays().subspan(first_buffer_);
  }

  // The array that decides the library, and its name.
  [[nodiscard]] std::pair<nb::handle, const char*> first() const {
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (by_row_[at].is_valid()) return {by_row_[at], kRows[at].name};
    }
    kit::refuse_call("a call needs logits or hidden_states");
  }

  // Borrows the arrays that were given, and makes the other outputs.
  Args& fill(const Arrays& arrays, const moer_routing& routing) {
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (!by_row_[at].is_valid()) continue;
      args_.*kRows[at].member =
          borrowed_[at].take(arrays, by_row_[at], wanted_by(kRows[at]), &tokens_);
    }
    take_gate(arrays);
    if (args_.logits == nullptr && args_.hidden_states == nullptr) {
      kit::refuse_call("a call needs logits or hidden_states");
    }
    for (const size_t at : outputs()) {
      if (!by_row_[at].is_valid()) make_output(arrays, at, routing);
    }
    return args_;
  }

  // NULL where the call brings none.
  [[nodiscard]] const moer_tensor* gate_weight() const { return gate_weight_; }
  [[nodiscard]] const moer_tensor* gate_bias() const { return gate_bias_; }
  [[nodiscard]] const GateCopy* gate() const { return gate_; }

  // The outputs, once the operation has run.
  [[nodiscard]] nb::tuple finish() const {
    for (size_t at = 0; at < kRows.size(); ++at) {
      // The counts were added to a copy.
      if (kRows[at].role == kit::Role::kCounts && by_row_[at].is_valid() &&
          borrowed_[at].owned().is_valid()) {
        parking_at_exit([&] { by_row_[at][nb::ellipsis()] = borrowed_[at].owned(); });
      }
    }
    nb::tuple_builder results(output_count_);
    for (const size_t at : outputs()) {
      results.put(nb::borrow(by_row_[at].is_valid() ? by_row_[at] : borrowed_[at].owned()));
    }
    return results.commit();
  }

 private:
  static constexpr size_t kGateWeight = kRows.size();
  static constexpr size_t kGateBias = kRows.size() + 1;
  static constexpr size_t kTensors = kRows.size() + 2;

  static size_t find(std::string_view name, kit::Role excluded) {
    static constexpr auto kNames = [] {
      std::array<std::string_view, kRows.size()> names;
      std::ranges::transform(kRows, names.begin(), [](const auto& row) { return row.name; });
      return names;
    }();
    const auto at = static_cast<size_t>(std::ranges::find(kNames, name) - kNames.begin());
    if (at < kRows.size() && kRows[at].role != excluded) return at;
    throw nb::type_error((std::string(Binding<Args>::kName) + " has no " +
                          (excluded == kit::Role::kOutput ? "input" : "output") + " named '" +
                          std::string(name) + "'")
                             .c_str());
  }

  [[nodiscard]] std::span<const size_t> outputs() const { return {outputs_.data(), output_count_}; }

  void given(size_t at, nb::handle array) { arrays_.at(count_++) = by_row_[at] = array; }

  void take_gate(const Arrays& arrays) {
    if (by_row_[kGateWeight].is_valid()) {
      gate_weight_ = borrowed_[kGateWeight].take(arrays, by_row_[kGateWeight],
                                                 {.name = "gate_weight", .is_matrix = true});
    }
    if (!by_row_[kGateBias].is_valid()) return;
    if (gate_weight_ == nullptr) kit::refuse_call("gate_bias needs gate_weight");
    gate_bias_ = borrowed_[kGateBias].take(arrays, by_row_[kGateBias], {.name = "gate_bias"});
  }

  void make_output(const Arrays& arrays, size_t at, const moer_routing& routing) {
    const kit::TensorRow<Args>& row = kRows[at];
    Extents rows;
    if (row.rows != kit::Dim::kTokens) {
      rows.push_back(kit::extent(row.rows, routing));
    } else if (tokens_.first().size() != 0) {
      rows = tokens_.first();
    } else {
      rows.push_back(1);  // a scalar, whose shape is about to be refused
    }
    const auto columns =
        row.is_matrix() ? std::optional(kit::extent(row.columns, routing)) : std::nullopt;
    args_.*row.member = borrowed_[at].make(arrays, output_dtype(row, options_), rows, columns);
    if (row.role == kit::Role::kCounts && !borrowed_[at].owned().is_none()) {
      parking_at_exit([&] { borrowed_[at].owned()[nb::ellipsis()] = 0; });
    }
  }

  const GateCopy* gate_;
  Options options_;
  Args args_ = sized<Args>();
  TokenShape tokens_;
  std::array<nb::handle, kTensors> by_row_;
  std::array<Borrowed, kTensors> borrowed_;
  std::array<nb::handle, kTensors> arrays_;
  size_t count_ = 0;
  size_t first_buffer_ = 0;
  std::array<size_t, kRows.size()> outputs_{};
  size_t output_count_ = 0;
  const moer_tensor* gate_weight_ = nullptr;
  const moer_tensor* gate_bias_ = nullptr;
};

}  // namespace moe_router::python
