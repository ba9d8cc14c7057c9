#include "reference/gate.hpp"

#include <algorithm>
#include <cmath>

#include "moe_router/kit/float_mode.hpp"

namespace moe_router::conformance {
namespace {

constexpr int64_t kChainLength = 256;

float exact_dot(const float* hidden, const float* weight, int64_t size) {
  float total = 0;
  for (int64_t first = 0; first < size; first += kChainLength) {
    float chain = 0;
    for (int64_t h = first; h < std::min(first + kChainLength, size); ++h) {
      chain = std::fma(hidden[h], weight[h], chain);
    }
    total += chain;
  }
  return total;
}

}  // namespace

std::vector<GateLogit> gate_row(const GateInputs& in, int64_t row) {
  std::vector<double> hidden(in.hidden_states.columns);
  for (int64_t h = 0; h < std::ssize(hidden); ++h) hidden[h] = in.hidden_states.number(row, h);
  std::vector<GateLogit> logits;
  for (int64_t expert = 0; expert < in.weight.rows; ++expert) {
    double sum = in.bias ? in.bias.number(expert) : 0.0;
    double magnitude = std::abs(sum);
    for (int64_t h = 0; h < std::ssize(hidden); ++h) {
      const double product = hidden[h] * in.weight.number(expert, h);
      sum += product;
      magnitude += std::abs(product);
    }
    // A whole ulp for each term, since some matrix units truncate where others round.
    logits.push_back({sum, static_cast<double>(hidden.size() + 2) * 0x1p-23 * magnitude});
  }
  return logits;
}

Tensor exact_logits(const GateInputs& in) {
  const kit::StandardFloatMode mode;
  const std::vector<float> hidden = in.hidden_states.numbers();
  const std::vector<float> weight = in.weight.numbers();
  const int64_t size = in.weight.columns;
  Tensor logits = Tensor::matrix(MOER_F32, in.hidden_states.rows, in.weight.rows);
  logits.for_each([&](int64_t row, int64_t expert) {
    const float dot = exact_dot(&hidden[row * size], &weight[expert * size], size);
    logits.set_number(row, expert, in.bias ? dot + in.bias.number(expert) : dot);
  });
  return logits;
}

Tensors<moer_logits_args> reference(const LogitsCase& test) {
  const Tensor logits = exact_logits(test.in);
  Tensors<moer_logits_args> out = test.out;
  for (int64_t row = 0; row < logits.rows; ++row)
    out["logits_out"].set_row(row, logits.row_bytes(row));
  return out;
}

}  // namespace moe_router::conformance
