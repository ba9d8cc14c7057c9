#include "judge/rounding.hpp"

#include <algorithm>
#include <cmath>
#include <set>

namespace moe_router::conformance {
namespace {

constexpr double kUlp = 0x1p-23;

class Keys {
 public:
  Keys(const moer_routing& routing, const ScoredRow& row)
      : routing_(routing), row_(row), relative_(relative_tolerance(routing, row)) {}

  [[nodiscard]] bool twins(int32_t a, int32_t b) const {
    return row_.cleaned[a] == row_.cleaned[b] && row_.biases[a] == row_.biases[b];
  }

  [[nodiscard]] bool may_swap(int32_t a, int32_t b) const {
    return !twins(a, b) && std::abs(double{row_.keys[a]} - row_.keys[b]) <= slack(a) + slack(b);
  }

  // Whether `a` comes before `b` under every rounding.
  [[nodiscard]] bool beats(int32_t a, int32_t b) const {
    return twins(a, b) ? a < b : row_.keys[a] > row_.keys[b] && !may_swap(a, b);
  }

  [[nodiscard]] bool groups_may_swap() const {
    if (routing_.topk_group == routing_.num_expert_group) return false;
    const auto leaders = group_leaders(routing_, row_);
    const std::vector<int32_t> order = best_first(group_scores(routing_, row_));
    const auto cut = order.begin() + routing_.topk_group;
    return std::any_of(order.begin(), cut, [&](int32_t kept) {
      return std::any_of(cut, order.end(), [&](int32_t dropped) {
        return groups_are_close(leaders[kept], leaders[dropped]);
      });
    });
  }

 private:
  // A score below 1e-36 may be 0.
  [[nodiscard]] double slack(int32_t expert) const {
    return relative_ * row_.scores[expert] + kUlp * std::abs(row_.keys[expert]) + 1e-36;
  }

  [[nodiscard]] bool groups_are_close(const std::vector<int32_t>& a,
                                      const std::vector<int32_t>& b) const {
    const auto same = [&](int32_t left, int32_t right) { return twins(left, right); };
    if (std::equal(a.begin(), a.end(), b.begin(), same) && are_settled(a) && are_settled(b))
      return false;
    double lead = 0;
    double allowed = 0;
    for (size_t i = 0; i < a.size(); ++i) {
      lead += double{row_.keys[a[i]]} - row_.keys[b[i]];
      allowed += 2 * (slack(a[i]) + slack(b[i]));
    }
    // Sums that overflow tie, however far apart they were.
    return lead <= allowed || (overflows(a) && overflows(b));
  }

  // Whether they lead their group under every rounding.
  [[nodiscard]] bool are_settled(const std::vector<int32_t>& leaders) const {
    const int size = routing_.num_experts / routing_.num_expert_group;
    const int first = leaders[0] / size * size;
    for (int32_t other = first; other < first + size; ++other) {
      if (other == leaders.front() || other == leaders.back()) continue;
      if (may_swap(other, leaders.front()) || may_swap(other, leaders.back())) return false;
    }
    return true;
  }

  [[nodiscard]] bool overflows(const std::vector<int32_t>& leaders) const {
    return leaders.size() > 1 && std::isinf(row_.keys[leaders[0]] + row_.keys[leaders[1]]);
  }

  const moer_routing& routing_;
  const ScoredRow& row_;
  double relative_;
};

}  // namespace

double relative_tolerance(const moer_routing& routing, const ScoredRow& row) {
  // The backend and the reference are each within 1e-5 of float64.
  constexpr double kBoth = 2e-5;
  if (routing.logit_softcap == 0) return kBoth;
  // An error of a few ulp in a capped logit passes through exp as a share of the score.
  double largest = 0;
  for (const float z : row.capped) largest = std::max<double>(largest, std::abs(z));
  for (const float z : row.shared) largest = std::max<double>(largest, std::abs(z));
  return kBoth + 16 * kUlp * largest;
}

bool rounding_decides(const moer_routing& routing, const ScoredRow& row) {
  if (row.keys_are_logits) return false;
  const Keys keys(routing, row);
  const std::vector<int32_t> ranked = rank_experts(routing, row);
  for (auto pick = ranked.begin(); pick != ranked.begin() + routing.top_k; ++pick) {
    const auto rival = [&](int32_t other) { return keys.may_swap(*pick, other); };
    if (std::any_of(pick + 1, ranked.end(), rival)) return true;
  }
  return keys.groups_may_swap();
}

bool rounding_explains(const moer_routing& routing, const ScoredRow& row,
                       const std::vector<int32_t>& picks) {
  if (row.keys_are_logits) return false;
  const Keys keys(routing, row);
  const int size = routing.num_experts / routing.num_expert_group;
  std::set<int32_t> groups;
  for (const int32_t pick : picks) {
    if (pick < 0 || pick >= routing.num_experts) return false;
    groups.insert(pick / size);
  }
  if (std::ssize(groups) > routing.topk_group) return false;

  // Where the groups are in doubt, only those of the picks are known to be kept.
  std::vector<int32_t> left = rank_experts(routing, row);
  if (keys.groups_may_swap()) {
    left = best_first(row.keys);
    std::erase_if(left, [&](int32_t expert) { return !groups.contains(expert / size); });
  }
  for (const int32_t pick : picks) {
    if (std::erase(left, pick) == 0) return false;
    const auto better = [&](int32_t other) { return keys.beats(other, pick); };
    if (std::any_of(left.begin(), left.end(), better)) return false;
  }
  return true;
}

}  // namespace moe_router::conformance
