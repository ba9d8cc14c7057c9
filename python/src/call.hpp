// Fills an operation's argument struct from a request, by the contract's rows. Real and traced
// calls both come through here.
#pragma once

#include "borrowed.hpp"
#include "experts.hpp"
#include "operations.hpp"

namespace moe_router::python {

template <class Args>
class Call {
  static constexpr const auto& kRows = kit::Operation<Args>::kTensors;
  static constexpr const auto& kExtras = Binding<Args>::kExtraInputs;
  using Row = kit::TensorRow<Args>;

 public:
  Call(const Request& request, const moer_routing& routing)
      : routing_(routing),
        gate_(request.gate),
        options_(request.options, Binding<Args>::kOptions),
        sizes_(routing) {
    for_each_item(request.inputs, [&](std::string_view name, nb::handle array) {
      const size_t at = find(name, kit::Role::kOutput);
      if (!array.is_none()) give(at, array);
    });
    for_each_item(request.outputs, [&](std::string_view name, nb::handle buffer) {
      const size_t at = find(name, kit::Role::kInput);
      if (given_[at].is_valid()) refuse(kRows[at].name, "is both given and named in emit");
      outputs_.at(output_count_++) = at;
      if (!buffer.is_none()) give(at, buffer);
    });
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (kRows[at].required && !kRows[at].is_written()) required(kRows[at].name, given_[at]);
    }
  }

  // Every array that the caller gave, and those of them that the operation writes to.
  [[nodiscard]] std::span<const nb::handle> arrays() const { return {arrays_.data(), count_}; }
  [[nodiscard]] std::span<const nb::handle> written() const {
    return {written_.data(), written_count_};
  }

  // The caller's counts, if any.
  [[nodiscard]] nb::handle load() const { return load_; }

  // The array that decides the library, and its name.
  [[nodiscard]] std::pair<nb::handle, const char*> first() const {
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (given_[at].is_valid()) return {given_[at], kRows[at].name};
    }
    checks::refuse_call("a call needs logits or hidden_states");
  }

  // Borrows the arrays that were given, and makes the other outputs. The host checks the result.
  Args& fill(const Arrays& arrays) {
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (given_[at].is_valid()) take(arrays, at, given_[at]);
    }
    if constexpr (HasGate<Args>) {
      if (gate_ != nullptr) take_gate();
    }
    const auto extras = std::span(given_).subspan(kRows.size());
    binding_.complete(args_, {routing_, arrays, options_, sizes_, tokens_, extras});
    for (const size_t at : outputs()) {
      if (!given_[at].is_valid()) make(arrays, at);
    }
    return args_;
  }

  [[nodiscard]] bool declines() const { return binding_.declines(args_, options_); }
  [[nodiscard]] double cost() const { return binding_.cost(sizes_); }
  [[nodiscard]] const GateCopy* gate() const { return gate_; }

  // The outputs, once the operation has run.
  [[nodiscard]] nb::tuple finish(const Arrays& arrays) const {
    for (size_t at = 0; at < kRows.size(); ++at) {
      if (kRows[at].role == kit::Role::kCounts && load_.is_valid() &&
          borrowed_[at].owned().is_valid()) {
        arrays.add_counts(load_, borrowed_[at].owned());
      }
    }
    nb::tuple_builder results(output_count_);
    for (const size_t at : outputs()) {
      results.put(nb::borrow(given_[at].is_valid() ? given_[at] : borrowed_[at].owned()));
    }
    return results.commit();
  }

 private:
  static constexpr auto kNames = [] {
    std::array<std::string_view, kRows.size() + kExtras.size()> names;
    std::ranges::copy(kExtras, std::ranges::transform(kRows, names.begin(), &Row::name).out);
    return names;
  }();

  static constexpr size_t index_of(std::string_view name) {
    return std::ranges::find(kNames, name) - kNames.begin();
  }

  static size_t find(std::string_view name, kit::Role excluded) {
    const size_t at = index_of(name);
    if (at < kRows.size() && kRows[at].role != excluded) return at;
    const bool input = excluded == kit::Role::kOutput;
    if (input && at >= kRows.size() && at < kNames.size()) return at;
    throw nb::type_error((std::string(kit::Operation<Args>::kName) + " has no " +
                          (input ? "input" : "output") + " named '" + std::string(name) + "'")
                             .c_str());
  }

  [[nodiscard]] std::span<const size_t> outputs() const { return {outputs_.data(), output_count_}; }

  void give(size_t at, nb::handle array) {
    arrays_.at(count_++) = given_[at] = array;
    if (at >= kRows.size()) return;
    if (kRows[at].role == kit::Role::kOutput) written_.at(written_count_++) = array;
    if (kRows[at].role == kit::Role::kCounts) load_ = array;
  }

  void take(const Arrays& arrays, size_t at, nb::handle array) {
    const Row& row = kRows[at];
    const moer_tensor* tensor = borrowed_[at].take(arrays, array, wanted_by(row), &tokens_);
    args_.*row.member = tensor;
    if (row.is_written()) return;
    if (sizes_[row.rows] == kit::kAnySize) sizes_.fix(row.rows, tensor->shape[0]);
    if (sizes_[row.columns] == kit::kAnySize) sizes_.fix(row.columns, tensor->shape[1]);
  }

  void take_gate() {
    constexpr size_t kWeight = index_of("gate_weight");
    constexpr size_t kBias = index_of("gate_bias");
    take(*gate_->arrays, kWeight, gate_->weight);
    if (!gate_->bias.is_none()) take(*gate_->arrays, kBias, gate_->bias);
  }

  void make(const Arrays& arrays, size_t at) {
    const Row& row = kRows[at];
    Extents rows;
    if (row.rows == kit::Dim::kTokens) rows = tokens_.of_outputs();
    // A size is open only if an input is missing or of the wrong rank, which the checks refuse.
    if (rows.empty()) rows.push_back(std::max<int64_t>(sizes_[row.rows], 0));
    if (row.role == kit::Role::kCounts) {
      args_.*row.member = borrowed_[at].make_counts(arrays, rows);
      return;
    }
    const auto columns = row.is_matrix() ? std::optional(sizes_[row.columns]) : std::nullopt;
    moer_dtype dtype = output_dtype(row, options_);
    if (dtype == 0) dtype = (args_.*kRows[0].member)->dtype;
    args_.*row.member = borrowed_[at].make(arrays, dtype, rows, columns);
  }

  const moer_routing& routing_;
  const GateCopy* gate_;
  Options options_;
  checks::Sizes sizes_;
  Args args_ = sized<Args>();
  TokenShape tokens_;
  [[no_unique_address]] Binding<Args> binding_;
  // By kNames.
  std::array<nb::handle, kNames.size()> given_;
  std::array<Borrowed, kRows.size()> borrowed_;
  // In the request's order.
  std::array<nb::handle, kNames.size()> arrays_;
  size_t count_ = 0;
  std::array<nb::handle, kRows.size()> written_;
  size_t written_count_ = 0;
  nb::handle load_;
  std::array<size_t, kRows.size()> outputs_{};
  size_t output_count_ = 0;
};

}  // namespace moe_router::python
