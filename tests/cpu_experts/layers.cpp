#include "cpu_experts/layers.hpp"

#include <algorithm>
#include <numeric>

namespace moe_router::test {

using namespace conformance;

ExpertsCase layer_case(const LayerShape& shape, const std::vector<int64_t>& rows) {
  const auto* format =
      std::ranges::find(kit::kWeightFormats, shape.format, &kit::WeightFormat::name);
  Random random(1);
  const auto draw = [&](int64_t outputs, int64_t inputs) {
    Projection made = dense_projection(*format, shape.experts, outputs, inputs);
    if (shape.transposed) {
      made.weight() =
          Stack::strided(format->dtype, 3, made.weight().shape, {outputs * inputs, 1, outputs});
    }
    for (int64_t expert = 0; expert < shape.experts; ++expert) fill_expert(random, made, expert);
    return made;
  };
  ExpertsCase test{.routing = plain_routing(8, 2, MOER_SCORING_SOFTMAX)};
  test.fields.activation = MOER_ACTIVATION_SILU;
  test.projections = {draw(shape.intermediate_size, shape.hidden_size),
                      draw(shape.intermediate_size, shape.hidden_size),
                      draw(shape.hidden_size, shape.intermediate_size)};

  const int64_t tokens = std::reduce(rows.begin(), rows.end());
  test.in["hidden_states"] =
      normal(random, Tensor::matrix(shape.hidden, tokens, shape.hidden_size));
  test.out["output"] = Tensor::matrix(shape.hidden, tokens, shape.hidden_size);
  test.in["weights"] = Tensor::matrix(MOER_F32, tokens, 1);
  test.in["ids"] = Tensor::matrix(MOER_I32, tokens, 1);
  for (int64_t expert = 0, token = 0; expert < std::ssize(rows); ++expert) {
    for (const int64_t end = token + rows[expert]; token < end; ++token) {
      test.in["weights"].set_number(token, 0, 0.75F);
      test.in["ids"].set_integer(token, 0, expert);
    }
  }
  return test;
}

Tensor run_experts(const CpuPlugin& plugin, const ExpertsCase& test, int workers) {
  const Target target = with_workers(plugin.Subject::target(test), workers);
  const CallOf<moer_experts_args> call(test, target);
  call.run();
  require_identical(call.judge(), test);
  return call.outputs()["output"];
}

}  // namespace moe_router::test
