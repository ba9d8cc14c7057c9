#include "judge/compare.hpp"

#include <cmath>
#include <functional>

#include "judge/tolerant.hpp"
#include "reference/dispatch.hpp"
#include "reference/route.hpp"

namespace moe_router::conformance {
namespace {

using RowTest = std::function<bool(int64_t row)>;

Verdict identical_unless(const std::string& fault) {
  return {fault.empty() ? Level::kIdentical : Level::kWrong, fault};
}

// Any NaN stands for any other.
std::string inexact_logit(const GateInputs& in, const Tensor& got, const RowTest& counts) {
  const Tensor want = exact_logits(in);
  for (int64_t row = 0; row < got.rows; ++row) {
    for (int64_t expert = 0; expert < got.columns && counts(row); ++expert) {
      const float wanted = want.number(row, expert);
      if (got.bits(row, expert) == want.bits(row, expert)) continue;
      if (std::isnan(wanted) && std::isnan(got.number(row, expert))) continue;
      return mismatch("logits_out", got, row, expert, to_text(wanted) + " by exact_gate");
    }
  }
  return {};
}

std::string logit_out_of_bound(const GateInputs& in, const Tensor& got, const RowTest& counts) {
  for (int64_t row = 0; row < got.rows; ++row) {
    if (!counts(row)) continue;
    const std::vector<GateLogit> want = gate_row(in, row);
    for (int64_t expert = 0; expert < got.columns; ++expert) {
      const auto [value, bound] = want[expert];
      if (std::abs(got.number(row, expert) - value) <= bound) continue;
      return mismatch("logits_out", got, row, expert, to_text(value) + " within " + to_text(bound));
    }
  }
  return {};
}

template <class Args>
std::string logits_fault(const CaseOf<Args>& test, const Tensor& got, const RowTest& counts) {
  return (test.exact_gate ? inexact_logit : logit_out_of_bound)(test.in, got, counts);
}

Verdict compare_routes(const Case& test, const Tensor& logits, const Outputs& got) {
  const Outputs want = reference(test, logits);
  // Ids come first: where they differ, the weights only follow.
  std::string inexact = difference("logical_ids", got["logical_ids"], want["logical_ids"]);
  if (inexact.empty()) inexact = difference("ids", got["ids"], want["ids"]);
  if (inexact.empty()) inexact = difference(got, want);
  if (inexact.empty()) return {Level::kIdentical, ""};
  const std::string fault = fault_beyond_rounding(test, logits, got);
  return fault.empty() ? Verdict{Level::kRight, inexact} : Verdict{Level::kWrong, fault};
}

}  // namespace

Verdict compare_values(const Case& test, const Outputs& got) {
  if (test.in["logits"]) return compare_routes(test, test.in["logits"], got);
  const Tensor& logits = got["logits_out"];
  if (!logits) return compare_routes(test, exact_logits(test.in), got);
  const std::string fault =
      logits_fault(test, logits, [&](int64_t row) { return !is_padding(test, row); });
  return fault.empty() ? compare_routes(test, logits, got) : Verdict{Level::kWrong, fault};
}

Verdict compare_values(const LogitsCase& test, const Tensors<moer_logits_args>& got) {
  return identical_unless(logits_fault(test, got["logits_out"], [](int64_t) { return true; }));
}

Verdict compare_values(const PlanCase& test, const Plan& got) {
  return identical_unless(difference(got, reference(test)));
}

Verdict compare_values(const PermuteCase& test, const Tensors<moer_permute_args>& got) {
  const Tensors<moer_permute_args> want = reference(test);
  std::string fault;
  for (int64_t row = 0; row < specified_rows(test) && fault.empty(); ++row) {
    fault = row_difference("rows", got["rows"], want["rows"], row);
  }
  return identical_unless(fault);
}

Verdict compare_values(const CombineCase& test, const Tensors<moer_combine_args>& got) {
  return identical_unless(difference(got, reference(test)));
}

}  // namespace moe_router::conformance
