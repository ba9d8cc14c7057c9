#include "judge/tolerant.hpp"

#include <algorithm>
#include <cmath>

#include "judge/difference.hpp"
#include "judge/rounding.hpp"

namespace moe_router::conformance {
namespace {

// Each function that returns a string gives what is wrong, or nothing.
class Tolerant {
 public:
  Tolerant(const Case& test, const Tensor& logits, const Outputs& got)
      : test_(test), logits_(logits), got_(got), want_(test.out) {}

  std::string fault() {
    for (int64_t row = 0; row < test_.tokens(); ++row) {
      if (std::string found = row_fault(row); !found.empty()) return found;
    }
    return load_is_known_ ? difference("expert_load", got_["expert_load"], want_["expert_load"])
                          : "";
  }

 private:
  std::string row_fault(int64_t row) {
    const ScoredRow scored = score_row(test_, logits_, row);
    std::vector<int32_t> picks = choose(test_, row, scored);
    if (!ids_are_given(test_, row) && !is_padding(test_, row)) {
      if (got_["logical_ids"] || !(test_.in["logical_to_physical"] || test_.in["expert_map"])) {
        const std::vector<int32_t> theirs = their_picks(row);
        if (theirs != picks && rounding_explains(test_.routing, scored, theirs)) picks = theirs;
      } else if (rounding_decides(test_.routing, scored)) {
        load_is_known_ = false;  // placement or the map hides what the backend picked
        return {};
      }
    }
    write_row(test_, row, scored, picks, want_);
    std::string found =
        row_difference("logical_ids", got_["logical_ids"], want_["logical_ids"], row);
    if (found.empty()) found = row_difference("ids", got_["ids"], want_["ids"], row);
    if (found.empty()) found = weight_fault(row, allowed_errors(scored, picks));
    return found.empty() ? packed_fault(row) : found;
  }

  [[nodiscard]] std::vector<int32_t> their_picks(int64_t row) const {
    const Tensor& ids = got_["logical_ids"] ? got_["logical_ids"] : got_["ids"];
    std::vector<int32_t> picks(test_.routing.top_k);
    for (int slot = 0; slot < test_.routing.top_k; ++slot) {
      picks[slot] = static_cast<int32_t>(ids.integer(row, slot));
    }
    return picks;
  }

  // For each slot's weight. An empty slot involves no arithmetic.
  [[nodiscard]] std::vector<double> allowed_errors(const ScoredRow& scored,
                                                   const std::vector<int32_t>& picks) const {
    const double relative = relative_tolerance(test_.routing, scored);
    const Tensor& scales = test_.in["expert_scale"];
    std::vector<double> allowed;
    for (const float weight : weigh(test_, scored, picks)) {
      const size_t slot = allowed.size();
      const bool is_shared = slot >= picks.size();
      double scale = std::abs(test_.routing.shared_expert_weight);
      if (!is_shared && picks[slot] == kEmpty) {
        allowed.push_back(0);
        continue;
      }
      if (!is_shared) scale = scales ? std::fmin(std::abs(scales.number(picks[slot])), 1e4) : 1;
      allowed.push_back(relative * std::abs(weight) + 2e-12 * std::max(1.0, scale));
    }
    return allowed;
  }

  [[nodiscard]] std::string weight_fault(int64_t row, const std::vector<double>& allowed) const {
    const bool shared_are_constant =
        test_.routing.shared_weight_func == MOER_SHARED_WEIGHT_CONSTANT;
    double sum = 0;
    for (int64_t slot = 0; slot < std::ssize(allowed); ++slot) {
      const bool is_copied = slot >= test_.routing.top_k && shared_are_constant;
      if (!is_near("weights", row, slot, is_copied ? 0 : allowed[slot])) {
        return mismatch("weights", got_["weights"], row, slot,
                        to_text(want_["weights"].number(row, slot)));
      }
      sum += allowed[slot];
    }
    if (!got_["dropped_weight"] || is_near("dropped_weight", row, 0, sum)) return {};
    return row_difference("dropped_weight", got_["dropped_weight"], want_["dropped_weight"], row);
  }

  // A sum may be infinite.
  [[nodiscard]] bool is_near(RowOf<moer_route_args> output, int64_t row, int64_t column,
                             double allowed) const {
    const double got = got_[output].number(row, column);
    const double want = want_[output].number(row, column);
    return got == want || std::abs(got - want) <= allowed;
  }

  [[nodiscard]] std::string packed_fault(int64_t row) const {
    const Tensor& packed = got_["packed"];
    for (int64_t slot = 0; slot < packed.columns; ++slot) {
      const uint32_t want = pack(got_["ids"].integer(row, slot), got_["weights"].number(row, slot));
      if (packed.bits(row, slot) == want) continue;
      return mismatch("packed", packed, row, slot, std::to_string(static_cast<int32_t>(want)));
    }
    return {};
  }

  const Case& test_;
  const Tensor& logits_;
  const Outputs& got_;
  Outputs want_;
  bool load_is_known_ = true;
};

}  // namespace

std::string fault_beyond_rounding(const Case& test, const Tensor& logits, const Outputs& got) {
  return Tolerant(test, logits, got).fault();
}

}  // namespace moe_router::conformance
