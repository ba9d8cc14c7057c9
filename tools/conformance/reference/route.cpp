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
  if (scoring_func == MOER_SCORING_SPARSEMIXER) return {};  // its scores depend on the picks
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
  if (test.in["forced_ids"]) {
    id = test.in["forced_ids"].integer(row, slot);
  } else {
    const int64_t token = test.in["token_ids"].integer(row);
    const Tensor& table = test.in["token_to_experts"];
    if (token >= 0 && token < table.rows) id = table.integer(token, slot);
  }
  return id >= 0 && id < test.routing.num_experts ? static_cast<int32_t>(id) : kEmpty;
}

// Sparsemixer: the share of a slot's expert in a softmax over the experts near it.
float mixer_share(const moer_routing& routing, const ScoredRow& row, int32_t id, int32_t taken) {
  if (id == taken) return 0;
  const std::vector<float>& z = row.cleaned;
  const float picked = z[id];
  float highest = kit::kLowest;
  for (int32_t e = 0; e < routing.num_experts; ++e) {
    if (e != taken) highest = std::max(highest, z[e]);
  }
  std::vector<float> terms(z.size(), 0.0F);
  for (int32_t e = 0; e < routing.num_experts; ++e) {
    const bool is_masked =
        (picked - z[e]) / std::max(std::abs(z[e]), picked) > 2 * routing.jitter_epsilon;
    if (e != taken && !is_masked) terms[e] = Exact::softmax_term(z[e], highest);
  }
  return Exact::softmax_term(picked, highest) * Exact::softmax_factor(sum_of(terms));
}

// What renormalizing sums: a term for each pick, and for each shared expert if they are joint.
std::vector<float> terms_of(const moer_routing& routing, const ScoredRow& row,
                            const std::vector<int32_t>& ids) {
  const bool joint = routing.shared_weight_func == MOER_SHARED_WEIGHT_JOINT;
  const std::vector<float> shared = joint ? row.shared : std::vector<float>();
  float highest = kit::kLowest;
  for (const int32_t id : ids) {
    if (id != kEmpty) highest = std::max(highest, row.capped[id]);
  }
  for (const float z : shared) highest = std::max(highest, z);

  const auto term = [&](float z, float its_score) {
    if (routing.renormalize == 0) return its_score;
    if (routing.scoring_func == MOER_SCORING_SOFTMAX) return Exact::softmax_term(z, highest);
    if (routing.renormalize_epsilon == 0)
      return Exact::ratio_term(routing.scoring_func, z, highest);
    return its_score;
  };
  std::vector<float> terms;
  for (const int32_t id : ids) {
    if (id == kEmpty) {
      terms.push_back(0);
    } else if (routing.scoring_func == MOER_SCORING_SPARSEMIXER) {
      terms.push_back(mixer_share(routing, row, id, terms.empty() ? kEmpty : ids[0]));
    } else {
      terms.push_back(term(row.capped[id], row.scores[id]));
    }
  }
  for (const float z : shared) terms.push_back(term(z, Exact::sigmoid(z)));
  return terms;
}

int64_t place(const Case& test, int64_t row, int32_t logical) {
  const Tensor& table = test.in["logical_to_physical"];
  if (logical == kEmpty || !table) return logical;
  const int64_t count = test.in["replica_count"].integer(logical);
  if (count < 1 || count > table.columns) return kEmpty;
  auto index = static_cast<uint32_t>(row);
  if (test.in["replica_offset"])
    index += static_cast<uint32_t>(test.in["replica_offset"].integer(0));
  if (test.routing.replica_choice == MOER_REPLICA_ROW_HASH) index *= 2654435769U;
  const int64_t id = table.integer(logical, index % count);
  return id >= 0 && id < test.routing.num_physical_experts ? id : kEmpty;
}

int64_t map_id(const Case& test, int64_t id) {
  if (id == kEmpty || !test.in["expert_map"]) return id;
  const int64_t mapped = test.in["expert_map"].integer(id);
  const int64_t most = test.out["packed"] ? MOER_MAX_PACKED_IDS - 1 : INT32_MAX;
  return mapped >= 0 && mapped <= most ? mapped : kEmpty;
}

void write_slot(const Case& test, int64_t row, int column, int64_t id, float weight, Outputs& out) {
  if (id == kEmpty || weight == 0.0F) weight = 0.0F;
  if (id == kEmpty) id = test.routing.padding_id;
  out["ids"].set_integer(row, column, id);
  out["weights"].set_number(row, column, weight);
  if (out["packed"]) out["packed"].set_bits(row, column, pack(id, weight));
}

bool is_image(const Case& test, int64_t row) {
  const Tensor& range = test.in["image_range"];
  if (!range) return false;
  const int64_t index = test.in["bias_index"].integer(row);
  return range.integer(0) <= index && index < range.integer(1);
}

}  // namespace

int64_t bias_row(const Case& test, int64_t row) {
  const int64_t index = test.in["bias_index"] ? test.in["bias_index"].integer(row) : 0;
  return index >= 0 && index < test.in["correction_bias"].rows ? index : 0;
}

ScoredRow score_row(const Case& test, const Tensor& logits, int64_t row) {
  const moer_routing& routing = test.routing;
  const Tensor& bias = is_image(test, row) ? test.in["image_bias"] : test.in["correction_bias"];
  const int64_t own_bias = bias_row(test, row);
  const auto capped = [&](float z) {
    return routing.logit_softcap > 0 ? Exact::softcap(z, routing.logit_softcap) : z;
  };
  ScoredRow scored{};
  for (int expert = 0; expert < routing.num_experts; ++expert) {
    scored.cleaned.push_back(Exact::clean(logits.number(row, expert)));
    scored.capped.push_back(capped(scored.cleaned.back()));
    const float given = !bias            ? 0
                        : bias.rank == 2 ? bias.number(own_bias, expert)
                                         : bias.number(expert);
    scored.biases.push_back(Exact::clean(given));
  }
  for (int64_t column = routing.num_experts; column < logits.columns; ++column) {
    scored.shared.push_back(capped(Exact::clean(logits.number(row, column))));
  }
  scored.scores = score(routing.scoring_func, scored.capped);

  const bool on_logits = routing.bias_target == MOER_BIAS_ON_LOGITS;
  const bool sums_two =
      routing.num_expert_group > 1 && routing.group_score == MOER_GROUP_SCORE_TOP2_SUM;
  scored.keys_are_logits = on_logits || (!bias && !sums_two);
  for (int expert = 0; expert < routing.num_experts; ++expert) {
    const float base = scored.keys_are_logits ? scored.cleaned[expert] : scored.scores[expert];
    const float key = base + scored.biases[expert];
    scored.keys.push_back(on_logits ? Exact::clean(key) : key);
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
  if (test.in["num_valid_tokens"]) return row >= test.in["num_valid_tokens"].integer(0);
  return test.in["padding_mask"] && test.in["padding_mask"].bits(row) != 0;
}

bool ids_are_given(const Case& test, int64_t row) {
  if (is_image(test, row)) return false;
  if (test.in["forced_mask"]) return test.in["forced_mask"].bits(row) != 0;
  return test.in["forced_ids"] || test.in["token_ids"];
}

std::vector<int32_t> choose(const Case& test, int64_t row, const ScoredRow& scored) {
  std::vector<int32_t> ids(test.routing.top_k, kEmpty);
  if (is_padding(test, row)) return ids;
  if (ids_are_given(test, row)) {
    for (int slot = 0; slot < test.routing.top_k; ++slot) ids[slot] = given_id(test, row, slot);
  } else {
    std::copy_n(rank_experts(test.routing, scored).begin(), ids.size(), ids.begin());
  }
  return ids;
}

std::vector<float> weigh(const Case& test, const ScoredRow& row, const std::vector<int32_t>& ids) {
  const moer_routing& routing = test.routing;
  std::vector<float> weights = terms_of(routing, row, ids);
  const float divisor = sum_of(weights) + routing.renormalize_epsilon;
  for (float& weight : weights) {
    if (routing.renormalize != 0 && divisor != 0) weight /= divisor;
    weight *= routing.routed_scaling_factor;
  }
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    if (!test.in["expert_scale"] || ids[slot] == kEmpty) continue;
    const float scale = test.in["expert_scale"].number(ids[slot]);
    weights[slot] *= std::isnan(scale) ? 0.0F : std::clamp(scale, -1e4F, 1e4F);
  }
  if (routing.shared_weight_func == MOER_SHARED_WEIGHT_SIGMOID) {
    for (const float z : row.shared)
      weights.push_back(Exact::sigmoid(z) * routing.shared_expert_weight);
  }
  weights.resize(routing.top_k + routing.num_fused_shared_experts, routing.shared_expert_weight);
  return weights;
}

void write_row(const Case& test, int64_t row, const ScoredRow& scored,
               const std::vector<int32_t>& logical, Outputs& out) {
  const moer_routing& routing = test.routing;
  std::vector<int64_t> ids;
  for (int slot = 0; slot < routing.top_k; ++slot) {
    const int64_t id = ids.emplace_back(place(test, row, logical[slot]));
    if (out["logical_ids"]) out["logical_ids"].set_integer(row, slot, logical[slot]);
    if (out["expert_load"] && id != kEmpty) {
      out["expert_load"].set_integer(id, 0, out["expert_load"].integer(id) + 1);
    }
  }
  for (int shared = 0; shared < routing.num_fused_shared_experts; ++shared) {
    ids.push_back(is_padding(test, row) ? kEmpty : routing.num_physical_experts + shared);
  }

  const std::vector<float> weights = weigh(test, scored, logical);
  float dropped = 0;
  for (int column = 0; column < std::ssize(ids); ++column) {
    const int64_t mapped = map_id(test, ids[column]);
    if (mapped == kEmpty && ids[column] != kEmpty) dropped += weights[column];
    write_slot(test, row, column, mapped, weights[column], out);
  }
  if (out["dropped_weight"]) out["dropped_weight"].set_number(row, 0, dropped);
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
    for (int64_t expert = 0; expert < out["logits_out"].columns; ++expert) {
      out["logits_out"].set_number(row, expert, logits.number(row, expert));
    }
  }
  return out;
}

Outputs reference(const Case& test) {
  return test.in["logits"] ? reference(test, test.in["logits"])
                           : reference(test, exact_logits(test.in));
}

}  // namespace moe_router::conformance
