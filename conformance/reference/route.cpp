#include "reference/route.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "moe_router/kit/exact.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::conformance {
namespace {

using kit::Exact;

float sum_of(const std::vector<float>& terms) {
  return kit::ordered_sum(static_cast<int>(terms.size()), [&](int i) { return terms[i]; });
}

std::vector<float> score(moer_scoring_func scoring_func, std::vector<float> row) {
  if (scoring_func != MOER_SCORING_SOFTMAX) {
    for (float& z : row) z = Exact::score(scoring_func, z);
    return row;
  }
  const float highest = *std::max_element(row.begin(), row.end());
  for (float& z : row) z = Exact::softmax_term(z, highest);
  const float factor = Exact::softmax_factor(sum_of(row));
  for (float& term : row) term *= factor;
  return row;
}

int32_t given_id(const Case& test, int64_t row, int slot) {
  int64_t id = kEmpty;
  if (test.in.forced_ids) {
    id = test.in.forced_ids.integer(row, slot);
  } else {
    const int64_t token = test.in.token_ids.integer(row);
    const Tensor& table = test.in.token_to_experts;
    if (token >= 0 && token < table.rows) id = table.integer(token, slot);
  }
  return id >= 0 && id < test.routing.num_experts ? static_cast<int32_t>(id) : kEmpty;
}

// Step 7.
std::vector<float> weigh(const Case& test, const ScoredRow& row, const std::vector<int32_t>& ids) {
  const moer_routing& routing = test.routing;
  const bool over_picks = routing.scoring_func == MOER_SCORING_SOFTMAX && routing.renormalize != 0;
  float highest = kit::kLowest;
  for (const int32_t id : ids) {
    if (id != kEmpty) highest = std::max(highest, row.capped[id]);
  }
  std::vector<float> weights(ids.size(), 0.0F);
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const int32_t id = ids[slot];
    if (id == kEmpty) continue;
    weights[slot] = over_picks ? Exact::softmax_term(row.capped[id], highest) : row.scores[id];
  }
  const float sum = sum_of(weights);
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    float& weight = weights[slot];
    if (routing.renormalize != 0) weight /= sum + routing.renormalize_epsilon;
    weight *= routing.routed_scaling_factor;
    if (test.in.expert_scale && ids[slot] != kEmpty) {
      const float scale = test.in.expert_scale.number(ids[slot]);
      weight *= std::isnan(scale) ? 0.0F : std::clamp(scale, -1e4F, 1e4F);
    }
  }
  return weights;
}

// Step 8.
int64_t place(const Case& test, int64_t row, int32_t logical) {
  const Tensor& table = test.in.logical_to_physical;
  if (logical == kEmpty || !table) return logical;
  const int64_t count = test.in.replica_count.integer(logical);
  if (count < 1 || count > table.columns) return kEmpty;
  auto turn = static_cast<uint64_t>(row);
  if (test.routing.replica_choice == MOER_REPLICA_ROW_HASH) turn = turn * 2654435769U & 0xFFFFFFFFU;
  const int64_t id = table.integer(logical, static_cast<int64_t>(turn) % count);
  return id >= 0 && id < test.routing.num_physical_experts ? id : kEmpty;
}

void write_slot(const Case& test, int64_t row, int column, int64_t id, float weight, Outputs& out) {
  if (id == kEmpty || weight == 0.0F) weight = 0.0F;
  if (id == kEmpty) id = test.routing.padding_id;
  out.ids.set_integer(row, column, id);
  out.weights.set_number(row, column, weight);
  if (out.packed) out.packed.set_bits(row, column, pack(id, weight));
}

}  // namespace

std::vector<GateLogit> gate_row(const Inputs& in, int64_t row) {
  std::vector<double> hidden(in.hidden_states.columns);
  for (int64_t h = 0; h < std::ssize(hidden); ++h) hidden[h] = in.hidden_states.number(row, h);
  std::vector<GateLogit> logits;
  for (int64_t expert = 0; expert < in.gate_weight.rows; ++expert) {
    double sum = in.gate_bias ? in.gate_bias.number(expert) : 0.0;
    double magnitude = std::abs(sum);
    for (int64_t h = 0; h < std::ssize(hidden); ++h) {
      const double product = hidden[h] * in.gate_weight.number(expert, h);
      sum += product;
      magnitude += std::abs(product);
    }
    // A whole ulp for each term, since some matrix units truncate where others round.
    logits.push_back({sum, static_cast<double>(hidden.size() + 2) * 0x1p-23 * magnitude});
  }
  return logits;
}

Tensor gate_logits(const Inputs& in) {
  Tensor logits = Tensor::matrix(MOER_F32, in.hidden_states.rows, in.gate_weight.rows);
  for (int64_t row = 0; row < logits.rows; ++row) {
    int64_t expert = 0;
    for (const GateLogit& logit : gate_row(in, row)) {
      logits.set_number(row, expert++, static_cast<float>(logit.value));
    }
  }
  return logits;
}

ScoredRow score_row(const Case& test, const Tensor& logits, int64_t row) {
  const moer_routing& routing = test.routing;
  const Tensor& bias = test.in.correction_bias;
  ScoredRow scored{};
  for (int expert = 0; expert < routing.num_experts; ++expert) {
    const float z = Exact::clean(logits.number(row, expert));
    const float cap = routing.logit_softcap;
    scored.cleaned.push_back(z);
    scored.capped.push_back(cap > 0 ? Exact::softcap(z, cap) : z);
    scored.biases.push_back(bias ? Exact::clean(bias.number(expert)) : 0.0F);
  }
  scored.scores = score(routing.scoring_func, scored.capped);
  const bool sums_two =
      routing.num_expert_group > 1 && routing.group_score == MOER_GROUP_SCORE_TOP2_SUM;
  scored.keys_are_logits = !bias && !sums_two;
  scored.keys = scored.cleaned;
  if (scored.keys_are_logits) return scored;
  for (int expert = 0; expert < routing.num_experts; ++expert) {
    scored.keys[expert] = scored.scores[expert] + scored.biases[expert];
  }
  return scored;
}

std::vector<int32_t> best_first(const std::vector<float>& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

std::vector<std::vector<int32_t>> group_leaders(const moer_routing& routing, const ScoredRow& row) {
  const int size = routing.num_experts / routing.num_expert_group;
  const size_t counted = routing.group_score == MOER_GROUP_SCORE_TOP2_SUM ? 2 : 1;
  std::vector<std::vector<int32_t>> leaders(routing.num_expert_group);
  for (const int32_t expert : best_first(row.keys)) {
    if (leaders[expert / size].size() < counted) leaders[expert / size].push_back(expert);
  }
  return leaders;
}

std::vector<float> group_scores(const moer_routing& routing, const ScoredRow& row) {
  std::vector<float> scores;
  for (const std::vector<int32_t>& leaders : group_leaders(routing, row)) {
    scores.push_back(row.keys[leaders[0]] + (leaders.size() > 1 ? row.keys[leaders[1]] : 0.0F));
  }
  return scores;
}

std::vector<int32_t> rank_experts(const moer_routing& routing, const ScoredRow& row) {
  std::vector<int32_t> experts = best_first(row.keys);
  if (routing.num_expert_group == 1) return experts;
  const std::vector<int32_t> groups = best_first(group_scores(routing, row));
  std::vector<bool> kept(groups.size(), false);
  for (int rank = 0; rank < routing.topk_group; ++rank) kept[groups[rank]] = true;
  const int size = routing.num_experts / routing.num_expert_group;
  std::erase_if(experts, [&](int32_t expert) { return !kept[expert / size]; });
  return experts;
}

bool is_padding(const Case& test, int64_t row) {
  if (test.in.num_valid_tokens) return row >= test.in.num_valid_tokens.integer(0);
  return test.in.padding_mask && test.in.padding_mask.bits(row) != 0;
}

std::vector<int32_t> choose(const Case& test, int64_t row, const ScoredRow& scored) {
  std::vector<int32_t> ids(test.routing.top_k, kEmpty);
  if (is_padding(test, row)) return ids;
  if (test.ids_are_given()) {
    for (int slot = 0; slot < test.routing.top_k; ++slot) ids[slot] = given_id(test, row, slot);
  } else {
    std::copy_n(rank_experts(test.routing, scored).begin(), ids.size(), ids.begin());
  }
  return ids;
}

void write_row(const Case& test, int64_t row, const ScoredRow& scored,
               const std::vector<int32_t>& logical, Outputs& out) {
  const moer_routing& routing = test.routing;
  const std::vector<float> weights = weigh(test, scored, logical);
  for (int slot = 0; slot < routing.top_k; ++slot) {
    const int64_t id = place(test, row, logical[slot]);
    write_slot(test, row, slot, id, weights[slot], out);
    if (out.logical_ids) out.logical_ids.set_integer(row, slot, logical[slot]);
    if (out.expert_load && id != kEmpty) {
      out.expert_load.set_integer(id, 0, out.expert_load.integer(id) + 1);
    }
  }
  for (int shared = 0; shared < routing.num_fused_shared_experts; ++shared) {
    const int64_t id = is_padding(test, row) ? kEmpty : routing.num_physical_experts + shared;
    write_slot(test, row, routing.top_k + shared, id, routing.shared_expert_weight, out);
  }
}

uint32_t pack(int64_t id, float weight) {
  return static_cast<uint32_t>(id) << 16 | kit::to_bf16(weight);
}

Outputs reference(const Case& test, const Tensor& logits) {
  const kit::StandardFloatMode mode;
  Outputs out = test.out;
  for (int64_t row = 0; row < test.tokens(); ++row) {
    const ScoredRow scored = score_row(test, logits, row);
    write_row(test, row, scored, choose(test, row, scored), out);
    for (int64_t expert = 0; expert < out.logits.columns; ++expert) {
      out.logits.set_number(row, expert, logits.number(row, expert));
    }
  }
  return out;
}

Outputs reference(const Case& test) {
  return test.in.logits ? reference(test, test.in.logits) : reference(test, gate_logits(test.in));
}

}  // namespace moe_router::conformance
