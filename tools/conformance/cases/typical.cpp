#include "cases/typical.hpp"

#include <algorithm>
#include <bit>
#include <random>

#include "moe_router/kit/settings.hpp"

namespace moe_router::conformance {
namespace {

// Users keep what `route --random T --seed N` gave them, so the engine, the distributions and the
// order of the draws must not change.
using Engine = std::mt19937_64;

template <class Draw>
Tensor filled(Tensor tensor, Draw draw) {
  tensor.for_each([&](int64_t row, int64_t column) { tensor.set_number(row, column, draw()); });
  return aligned(std::move(tensor));
}

Tensor drawn(Engine& engine, Tensor tensor, float deviation = 1) {
  std::normal_distribution<float> next(0, deviation);
  return filled(std::move(tensor), [&] { return next(engine); });
}

void add_gate(Engine& engine, Case& test, const TypicalShape& shape) {
  const int64_t rows = kit::extent(kit::Dim::kLogits, test.routing);
  const moer_dtype dtype = shape.weight_dtype != 0 ? shape.weight_dtype : shape.dtype;
  test.in["gate_weight"] = drawn(engine, Tensor::matrix(dtype, rows, shape.hidden_size, shape.gap),
                                 1 / std::sqrt(static_cast<float>(shape.hidden_size)));
  if (shape.gate_bias) {
    test.in["gate_bias"] = drawn(engine, Tensor::vector(dtype, rows, shape.gap), 0.1F);
  }
}

Tensor token_ids(Engine& engine, int64_t tokens, int64_t vocabulary) {
  std::uniform_int_distribution<int64_t> next(0, std::max<int64_t>(vocabulary - 1, 0));
  Tensor ids = aligned(Tensor::vector(MOER_I64, tokens));
  for (int64_t row = 0; row < tokens; ++row) ids.set_integer(row, 0, next(engine));
  return ids;
}

}  // namespace

Tensor aligned(Tensor tensor) {
  tensor.edge = Edge::kAligned;
  return tensor;
}

Tensor normal(Random& random, Tensor tensor, float deviation, float mean) {
  return filled(std::move(tensor), [&] { return mean + deviation * random.normal(); });
}

moer_routing plain_routing(int experts, int top_k, moer_scoring_func scoring_func) {
  moer_routing routing = kit::routing_defaults();
  routing.num_experts = routing.num_physical_experts = experts;
  routing.top_k = top_k;
  routing.scoring_func = scoring_func;
  return routing;
}

void add_typical_inputs(Case& test, const TypicalShape& shape) {
  Engine engine(test.seed);
  Inputs& in = test.in;
  if (test.routing.use_correction_bias != 0 && !in["correction_bias"]) {
    in["correction_bias"] =
        drawn(engine, Tensor::vector(MOER_F32, test.routing.num_experts), 0.05F);
  }
  if (shape.hidden_size != 0 && !in["gate_weight"]) add_gate(engine, test, shape);
  const auto rows = [&](int64_t width) {
    return drawn(engine, Tensor::matrix(shape.dtype, shape.tokens, width, shape.gap));
  };
  if (shape.hidden_size != 0) {
    in["hidden_states"] = rows(shape.hidden_size);
  } else {
    in["logits"] = rows(kit::extent(kit::Dim::kLogits, test.routing));
  }
  if (const Tensor& table = in["token_to_experts"]) {
    in["token_ids"] = token_ids(engine, shape.tokens, table.rows);
  }
}

void add_output(Case& test, RowOf<moer_route_args> row, int64_t gap, moer_dtype dtype) {
  const auto size = [&](kit::Dim dim) {
    const int64_t fixed = kit::extent(dim, test.routing);
    return fixed != kit::kAnySize ? fixed : test.size_of(dim);
  };
  if (dtype == 0) dtype = std::countr_zero(row->dtypes);
  Tensor tensor = row->is_matrix() ? Tensor::matrix(dtype, size(row->rows), size(row->columns), gap)
                                   : Tensor::vector(dtype, size(row->rows), gap);
  for (int64_t i = 0; i < tensor.rows && row->role == kit::Role::kCounts; ++i) {
    tensor.set_integer(i, 0, 0);
  }
  test.out[row] = aligned(std::move(tensor));
}

Case typical_case(uint64_t seed, const moer_routing& routing, const TypicalShape& shape) {
  Case test{.seed = seed, .routing = routing};
  add_typical_inputs(test, shape);
  add_output(test, "weights");
  add_output(test, "ids");
  return test;
}

}  // namespace moe_router::conformance
