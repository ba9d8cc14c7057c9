#include "gpu/cases.hpp"

#include "cases/typical.hpp"
#include "reference/dispatch.hpp"

namespace moe_router::test {

using conformance::Tensor;

moer_routing settings(int experts, int top_k, moer_scoring_func scoring_func, int groups) {
  moer_routing routing = conformance::plain_routing(experts, top_k, scoring_func);
  routing.renormalize = 1;
  routing.use_correction_bias = scoring_func == MOER_SCORING_SOFTMAX ? 0 : 1;
  routing.num_expert_group = groups;
  routing.topk_group = (groups + 1) / 2;
  routing.group_score = MOER_GROUP_SCORE_TOP2_SUM;
  return routing;
}

std::vector<moer_routing> settings_for_each_kernel(int width) {
  std::vector<moer_routing> all;
  for (const int keys : {2, 4, 8, 12, 16, 28, 32, 33}) {
    const int experts = keys * width;
    all.push_back(settings(experts, 8, MOER_SCORING_SOFTMAX));
    all.push_back(settings(experts, width, MOER_SCORING_SIGMOID));
    for (const int groups : {2, 8, width}) {
      all.push_back(settings(experts, 6, MOER_SCORING_SIGMOID, groups));
    }
    all.push_back(settings(experts / 3 * 3, 6, MOER_SCORING_SQRTSOFTPLUS, 3));
  }
  all.push_back(settings(MOER_MAX_EXPERTS, MOER_MAX_TOP_K, MOER_SCORING_SOFTMAX, 2048));
  return all;
}

Case plain_case(uint64_t seed, const moer_routing& routing, int64_t tokens, moer_dtype dtype) {
  return conformance::typical_case(seed, routing, {tokens, dtype});
}

Case gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape) {
  Case test = conformance::typical_case(
      seed, routing,
      {shape.tokens, shape.hidden_dtype, shape.hidden_size, shape.weight_dtype, true});
  test.in["num_valid_tokens"] = Tensor::vector(MOER_I32, 1);
  test.in["num_valid_tokens"].set_integer(0, 0, shape.tokens);
  conformance::add_output(test, "logits_out");
  return test;
}

Case exact_gate_case(uint64_t seed, const moer_routing& routing, const GateShape& shape) {
  Case test = gate_case(seed, routing, shape);
  test.exact_gate = true;
  return test;
}

conformance::PlanCase even_plan_case(uint64_t seed, int64_t tokens, int64_t width, int experts,
                                     int64_t block_size, moer_empty_slots empty_slots) {
  conformance::Random random(seed);
  Tensor ids = Tensor::matrix(MOER_I32, tokens, width);
  for (int64_t slot = 0; slot < tokens * width; ++slot) {
    ids.set_integer(slot / width, slot % width, random.between(-1, experts - 1));
  }
  return conformance::plan_case(settings(8, 2, MOER_SCORING_SOFTMAX), ids,
                                {block_size, experts, empty_slots});
}

conformance::PermuteCase permute_case(const conformance::PlanCase& plan, int64_t hidden_size,
                                      moer_dtype dtype) {
  conformance::Random random(plan.seed);
  const Tensor hidden = Tensor::matrix(dtype, plan.tokens(), hidden_size);
  return conformance::permute_case(plan.routing, conformance::normal(random, hidden),
                                   conformance::reference(plan));
}

conformance::CombineCase combine_case(const conformance::PlanCase& plan, int64_t hidden_size,
                                      moer_dtype dtype) {
  conformance::Random random(plan.seed);
  const Tensor& ids = plan.in["ids"];
  Tensor rows = conformance::normal(
      random, Tensor::matrix(dtype, plan.out["sorted_slots"].rows, hidden_size));
  Tensor weights = conformance::normal(random, Tensor::matrix(MOER_F32, ids.rows, ids.columns));
  return conformance::combine_case(plan.routing, std::move(rows), std::move(weights),
                                   conformance::reference(plan));
}

}  // namespace moe_router::test
