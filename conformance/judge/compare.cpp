#include "judge/compare.hpp"

#include <algorithm>
#include <cmath>

#include "judge/rounding.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "reference/route.hpp"

namespace moe_router::conformance {
namespace {

// Each function that returns a string gives what is wrong, or nothing.

std::string element(const Tensor& tensor, int64_t row, int64_t column) {
  return tensor.dtype == MOER_F32 ? to_text(tensor.number(row, column))
                                  : std::to_string(tensor.integer(row, column));
}

std::string mismatch(const char* name, const Tensor& got, int64_t row, int64_t column,
                     const std::string& wanted) {
  const std::string index =
      std::to_string(row) + (got.rank == 2 ? ", " + std::to_string(column) : "");
  const auto untouched = Tensor::vector(got.dtype, 1);
  const bool written = got.bits(row, column) != untouched.bits(0);
  return std::string(name) + "[" + index + "] " +
         (written ? "is " + element(got, row, column) : "was not written") + ", wanted " + wanted;
}

std::string row_difference(const char* name, const Tensor& got, const Tensor& want, int64_t row) {
  for (int64_t column = 0; column < got.columns; ++column) {
    if (got.bits(row, column) == want.bits(row, column)) continue;
    return mismatch(name, got, row, column, element(want, row, column));
  }
  return {};
}

std::string difference(const char* name, const Tensor& got, const Tensor& want) {
  if (got.bytes == want.bytes) return {};
  std::string found;
  for (int64_t row = 0; row < got.rows && found.empty(); ++row)
    found = row_difference(name, got, want, row);
  return found;
}

// Ids come first: where they differ, the weights only follow.
std::string first_difference(const Outputs& got, const Outputs& want) {
  for (const std::string& found :
       {difference("logical_ids", got.logical_ids, want.logical_ids),
        difference("ids", got.ids, want.ids), difference("weights", got.weights, want.weights),
        difference("packed", got.packed, want.packed),
        difference("expert_load", got.expert_load, want.expert_load)}) {
    if (!found.empty()) return found;
  }
  return {};
}

// Padded rows need no logits.
std::string logits_out_of_bound(const Case& test, const Tensor& got) {
  for (int64_t row = 0; row < got.rows; ++row) {
    if (is_padding(test, row)) continue;
    const std::vector<GateLogit> want = gate_row(test.in, row);
    for (int64_t expert = 0; expert < got.columns; ++expert) {
      const auto [value, bound] = want[expert];
      if (std::abs(got.number(row, expert) - value) <= bound) continue;
      return mismatch("logits_out", got, row, expert, to_text(value) + " within " + to_text(bound));
    }
  }
  return {};
}

// The first level. It follows the backend's picks wherever rounding explains them.
class Tolerant {
 public:
  Tolerant(const Case& test, const Tensor& logits, const Outputs& got)
      : test_(test), logits_(logits), got_(got), want_(test.out) {}

  std::string fault() {
    for (int64_t row = 0; row < test_.tokens(); ++row) {
      if (std::string found = row_fault(row); !found.empty()) return found;
    }
    return load_is_known_ ? difference("expert_load", got_.expert_load, want_.expert_load) : "";
  }

 private:
  std::string row_fault(int64_t row) {
    const ScoredRow scored = score_row(test_, logits_, row);
    std::vector<int32_t> picks = choose(test_, row, scored);
    if (!test_.ids_are_given() && !is_padding(test_, row)) {
      if (got_.logical_ids || !test_.in.logical_to_physical) {
        const std::vector<int32_t> theirs = their_picks(row);
        if (theirs != picks && rounding_explains(test_.routing, scored, theirs)) picks = theirs;
      } else if (rounding_decides(test_.routing, scored)) {
        load_is_known_ = false;  // placement hides what the backend picked
        return {};
      }
    }
    write_row(test_, row, scored, picks, want_);
    std::string found = row_difference("logical_ids", got_.logical_ids, want_.logical_ids, row);
    if (found.empty()) found = row_difference("ids", got_.ids, want_.ids, row);
    if (found.empty()) found = weight_fault(row, picks, relative_tolerance(test_.routing, scored));
    return found.empty() ? packed_fault(row) : found;
  }

  [[nodiscard]] std::vector<int32_t> their_picks(int64_t row) const {
    const Tensor& ids = got_.logical_ids ? got_.logical_ids : got_.ids;
    std::vector<int32_t> picks(test_.routing.top_k);
    for (int slot = 0; slot < test_.routing.top_k; ++slot) {
      picks[slot] = static_cast<int32_t>(ids.integer(row, slot));
    }
    return picks;
  }

  [[nodiscard]] std::string weight_fault(int64_t row, const std::vector<int32_t>& picks,
                                         double relative) const {
    for (int64_t slot = 0; slot < got_.weights.columns; ++slot) {
      const double want = want_.weights.number(row, slot);
      double allowed = 0;  // shared and empty slots involve no arithmetic
      if (slot < std::ssize(picks) && picks[slot] != kEmpty) {
        const Tensor& scales = test_.in.expert_scale;
        const double scale = scales ? std::fmin(std::abs(scales.number(picks[slot])), 1e4) : 1;
        allowed = relative * std::abs(want) + 2e-12 * std::max(1.0, scale);
      }
      if (std::abs(got_.weights.number(row, slot) - want) <= allowed) continue;
      return mismatch("weights", got_.weights, row, slot, to_text(want));
    }
    return {};
  }

  [[nodiscard]] std::string packed_fault(int64_t row) const {
    for (int64_t slot = 0; slot < got_.packed.columns; ++slot) {
      const uint32_t want = pack(got_.ids.integer(row, slot), got_.weights.number(row, slot));
      if (got_.packed.bits(row, slot) == want) continue;
      return mismatch("packed", got_.packed, row, slot, std::to_string(static_cast<int32_t>(want)));
    }
    return {};
  }

  const Case& test_;
  const Tensor& logits_;
  const Outputs& got_;
  Outputs want_;
  bool load_is_known_ = true;
};

Verdict compare_routes(const Case& test, const Tensor& logits, const Outputs& got) {
  const std::string inexact = first_difference(got, reference(test, logits));
  if (inexact.empty()) return {Level::kIdentical, ""};
  const std::string fault = Tolerant(test, logits, got).fault();
  return fault.empty() ? Verdict{Level::kRight, inexact} : Verdict{Level::kWrong, fault};
}

}  // namespace

Verdict compare(const Case& test, const Outputs& got) {
  const kit::StandardFloatMode mode;
  for (const auto& field : kOutputs) {
    if ((got.*field.tensor).gaps_hold_canaries()) continue;
    return {Level::kWrong, std::string("wrote between the rows of ") + field.name};
  }
  if (test.in.logits) return compare_routes(test, test.in.logits, got);
  if (!got.logits) return compare_routes(test, gate_logits(test.in), got);
  const std::string fault = logits_out_of_bound(test, got.logits);
  return fault.empty() ? compare_routes(test, got.logits, got) : Verdict{Level::kWrong, fault};
}

}  // namespace moe_router::conformance
