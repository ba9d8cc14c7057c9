// The reference's experts against answers worked out from docs/experts.md.
#include "reference/experts.hpp"

#include <doctest/doctest.h>

#include <cmath>

#include "moe_router/kit/batch.hpp"

using namespace moe_router;
using namespace moe_router::conformance;

namespace {

Projection scalar(float value) {
  Projection projection = dense_projection({"f32", MOER_F32}, 1, 1, 1);
  projection.weight().memory.set_number(0, 0, value);
  return projection;
}

// One token of `hidden` ones, with one slot of weight 1, for an expert that gives act(g, u).
ExpertsCase one_slot(moer_activation activation, float g, float u, int64_t hidden = 1) {
  ExpertsCase test;
  test.fields.activation = activation;
  (test.in["ids"] = Tensor::matrix(MOER_I32, 1, 1)).set_integer(0, 0, 0);
  (test.in["weights"] = Tensor::matrix(MOER_F32, 1, 1)).set_number(0, 0, 1);
  test.in["hidden_states"] = Tensor::matrix(MOER_F32, 1, hidden);
  for (int64_t i = 0; i < hidden; ++i) test.in["hidden_states"].set_number(0, i, 1);
  test.projections = {scalar(g), scalar(u), scalar(1)};
  return test;
}

doctest::Approx result(const ExpertsCase& test) {
  return doctest::Approx(reference(test).at(0).at(0).value).epsilon(1e-6);
}

}  // namespace

TEST_CASE("each activation has its formula") {
  const auto of = [](moer_activation activation, float limit = 0, float up_limit = 0,
                     float alpha = 0) {
    ExpertsCase test = one_slot(activation, 2, -3);
    test.fields.limit = limit, test.fields.up_limit = up_limit, test.fields.alpha = alpha;
    return result(test);
  };
  CHECK(of(MOER_ACTIVATION_SILU) == -3 * 1.7615942);
  CHECK(of(MOER_ACTIVATION_GELU) == -3 * 1.9544997);
  CHECK(of(MOER_ACTIVATION_GELU_TANH) == -3 * 1.9545977);
  CHECK(of(MOER_ACTIVATION_RELU2) == -12);
  CHECK(of(MOER_ACTIVATION_CLAMP_SILU, 1) == -0.7310586);
  CHECK(of(MOER_ACTIVATION_SILU_CLAMP, 1) == -1);
  CHECK(of(MOER_ACTIVATION_SWIGLU_OAI, 1.5F, 0, 2) == 1.5 * 0.9525741 * -0.5);
  CHECK(of(MOER_ACTIVATION_SITU, 2) == 2 * 0.7615942 * 0.8807971 * -3);
  CHECK(of(MOER_ACTIVATION_SITU, 2, 3) == 2 * 0.7615942 * 0.8807971 * -3 * 0.7615942);
}

TEST_CASE("a slot's weight multiplies the down bias too, or else the input") {
  ExpertsCase test = one_slot(MOER_ACTIVATION_RELU2, 0, 3);
  test.projections[0] = {};
  (test.projections[2].bias() = Stack::dense(MOER_F32, 2, {1, 1, 1})).memory.set_number(0, 0, 1);
  test.in["weights"].set_number(0, 0, 0.5F);
  CHECK(result(test) == 5);
  test.fields.weights_on_input = 1;
  CHECK(result(test) == 3.25);
  test.in["ids"].set_integer(0, 0, 1);
  CHECK(result(test) == 0);
}

TEST_CASE("the reference and the kit decode every code with every scale alike") {
  CHECK(kit::from_e4m3(0x7E) == 448);
  CHECK(kit::from_e4m3(0x81) == -0x1p-9F);
  CHECK(kit::from_e8m0(0) == 0x1p-127F);
  CHECK(kit::from_e2m1(13) == -3);
  for (const moer_dtype dtype : {MOER_F8_E4M3, MOER_FP4X2, MOER_INT4X2}) {
    // Only the first input counts, and the gate gives 1.
    ExpertsCase test = one_slot(MOER_ACTIVATION_RELU2, 1, 1, 2);
    test.in["hidden_states"].set_number(0, 1, 0);
    test.projections = {dense_projection({"", MOER_F32}, 1, 1, 2),
                        dense_projection({"", dtype, MOER_E8M0, 1, 32, true}, 1, 1, 2),
                        dense_projection({"", MOER_F32}, 1, 2, 1)};
    for (const int at : {0, 1}) {
      for (const int which : {0, 2}) test.projections[which].weight().memory.set_number(at, 0, 1);
    }
    Projection& up = test.projections[1];
    std::ranges::fill(up.weight().memory.bytes, 0);
    const auto stack = [](const Stack& each) { return each.view(each.memory.bytes.data()); };
    const moer_projection view{sizeof(view), stack(up.weight()),     stack(up.scales()),
                               {},           stack(up.multiplier()), {1, 32}};
    const kit::Projection decoder = kit::projection_of(&view);
    for (int code = 0; code < 256; ++code) {
      const int scale = 255 - code;
      up.weight().memory.set_bits(0, 0, code);
      up.scales().memory.set_bits(0, 0, scale);
      up.multiplier().memory.set_number(0, 0, std::ldexp(1.0F, (127 - scale) / 2));
      const double entry =
          double{decoder.value(0, 0, 0)} * decoder.scale(0, 0, 0) * decoder.multiplier_of(0);
      const std::vector<Estimate> row = reference(test)[0];
      CHECK((std::isnan(entry) ? row.empty() : row.at(0).value == entry));
    }
  }
}
