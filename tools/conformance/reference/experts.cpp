#include "reference/experts.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "judge/compare.hpp"
#include "judge/difference.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::conformance {
namespace {

using Row = std::vector<Estimate>;

double square(double value) { return value * value; }

// What rounding to a type may do.
struct Precision {
  double relative;
  double absolute;
  double largest;
  double norm_bound;  // the contract's, on the relative error of a whole output

  [[nodiscard]] double squared_error(double value) const {
    return square(relative * std::abs(value) + absolute);
  }
};
constexpr Precision kF32{0x1p-24, 0x1p-126, 1e38, 1e-5};
constexpr Precision kBf16{0x1p-8, 0x1p-126, 1e38, 7e-3};
constexpr Precision kF16{0x1p-11, 0x1p-25, 6e4, 9e-4};

const Precision& precision_of(const ExpertsCase& test) {
  const moer_dtype dtype = test.in["hidden_states"].dtype;
  return dtype == MOER_BF16 ? kBf16 : dtype == MOER_F16 ? kF16 : kF32;
}

double minifloat(int code, int exponent_bits, int mantissa_bits) {
  const int mantissa = code & ((1 << mantissa_bits) - 1);
  const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(mantissa + (exponent == 0 ? 0 : 1 << mantissa_bits),
                                 std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
}

// `input` counts values, two of which may share an element.
double value_of(const Stack& stack, int64_t expert, int64_t output = 0, int64_t input = 0) {
  const moer_dtype dtype = stack.memory.dtype;
  if (dtype == MOER_FP4X2 || dtype == MOER_INT4X2) {
    const auto byte = static_cast<int>(stack.memory.bits(stack.index(expert, output, input / 2)));
    const int code = input % 2 == 0 ? byte % 16 : byte / 16;
    return dtype == MOER_FP4X2 ? minifloat(code, 2, 1) : code - 8;
  }
  const int64_t index = stack.index(expert, output, input);
  const auto byte = static_cast<int>(stack.memory.bits(index));
  if (dtype == MOER_F8_E4M3) return byte % 128 == 127 ? NAN : minifloat(byte, 4, 3);
  if (dtype == MOER_E8M0) return byte == 255 ? NAN : std::ldexp(1.0, byte - 127);
  return stack.memory.number(index);
}

// One expert's part of a projection, decoded.
class Matrix {
 public:
  Matrix(const Projection& from, int64_t expert, const Precision& precision)
      : precision_(precision) {
    if (!from) return;
    const double multiplier = from.multiplier() ? value_of(from.multiplier(), expert) : 1;
    const int64_t inputs = from.inputs();
    for (int64_t output = 0; output < from.weight().shape[1]; ++output) {
      biases_.push_back(from.bias() ? value_of(from.bias(), expert, output) : 0);
      for (int64_t input = 0; input < inputs; ++input) {
        const double scale = from.scales() ? value_of(from.scales(), expert, output / from.block[0],
                                                      input / from.block[1])
                                           : 1;
        entries_.push_back(value_of(from.weight(), expert, output, input) * scale * multiplier);
      }
    }
  }

  // Each entry may be rounded to the hidden states' type, and each partial sum is rounded to f32.
  [[nodiscard]] Row times(const Row& inputs) const {
    Row outputs;
    const double* entry = entries_.data();
    for (const double bias : biases_) {
      Estimate sum{bias};
      double squares = square(bias);
      for (const auto [input, squared_error] : inputs) {
        sum.value += *entry * input;
        squares += square(*entry * input);
        sum.squared_error +=
            square(*entry) * squared_error + precision_.squared_error(*entry) * square(input);
        ++entry;
      }
      sum.squared_error += square(kF32.relative) * static_cast<double>(inputs.size() + 4) * squares;
      outputs.push_back(sum);
    }
    return outputs;
  }

 private:
  const Precision& precision_;
  std::vector<double> entries_;
  std::vector<double> biases_;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activate(const moer_experts_args& with, double g, double u) {
  const double limit = with.limit;
  const double capped = std::min(g, limit);
  const double clamped = std::clamp(u, -limit, limit);
  switch (with.activation) {
    case MOER_ACTIVATION_SILU: return g * sigmoid(g) * u;
    case MOER_ACTIVATION_GELU: return g / 2 * std::erfc(-g / std::numbers::sqrt2) * u;
    case MOER_ACTIVATION_GELU_TANH:
      return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) *
             u;
    case MOER_ACTIVATION_RELU2: return square(std::max(g, 0.0)) * u;
    case MOER_ACTIVATION_CLAMP_SILU: return capped * sigmoid(capped) * clamped;
    case MOER_ACTIVATION_SILU_CLAMP: return std::min(g * sigmoid(g), limit) * clamped;
    case MOER_ACTIVATION_SWIGLU_OAI: return capped * sigmoid(with.alpha * capped) * (clamped + 1);
    case MOER_ACTIVATION_SITU:
      return limit * std::tanh(g / limit) * sigmoid(g) *
             (with.up_limit != 0 ? with.up_limit * std::tanh(u / with.up_limit) : u);
    default: throw Error(MOER_INTERNAL, "the reference lacks an activation");
  }
}

// A backend is wrong beyond this many times an Estimate's error: seven standard deviations or more.
constexpr double kErrorsAllowed = 4;

Estimate activate(const moer_experts_args& with, Estimate g, Estimate u,
                  const Precision& precision) {
  const double value = activate(with, g.value, u.value);
  const double g_step = kErrorsAllowed * std::sqrt(g.squared_error);
  const double u_step = kErrorsAllowed * std::sqrt(u.squared_error);
  const auto moved = [&](double by_g, double by_u) {
    return std::max(square(activate(with, g.value + by_g, u.value + by_u) - value),
                    square(activate(with, g.value - by_g, u.value - by_u) - value)) /
           square(kErrorsAllowed);
  };
  // Exponentials and their like are approximated in f32.
  const double approximation =
      16 * kF32.relative * (std::abs(g.value) + 1) * (std::abs(u.value) + 1);
  return {value, moved(g_step, 0) + moved(0, u_step) + square(approximation) +
                     precision.squared_error(value)};
}

bool fits(const Row& row, const Precision& precision) {
  return std::ranges::all_of(
      row, [&](Estimate each) { return std::abs(each.value) < precision.largest; });
}

class Expert {
 public:
  Expert(const ExpertsCase& test, int64_t expert)
      : test_(test),
        precision_(precision_of(test)),
        gate_(test.projections[0], expert, precision_),
        up_(test.projections[1], expert, precision_),
        down_(test.projections[2], expert, precision_) {}

  void add_slot(int64_t token, int64_t slot, Row& sums) const {
    const double weight = test_.in["weights"].number(token, slot);
    const bool on_input = test_.fields.weights_on_input != 0;
    const Tensor& hidden = test_.in["hidden_states"];
    Row input;
    for (int64_t column = 0; column < hidden.columns; ++column) {
      input.push_back({hidden.number(token, column) * (on_input ? weight : 1)});
    }
    const Row gates = gate_.times(input);
    Row inner = up_.times(input);
    const bool is_finite = fits(gates, kF32) && fits(inner, kF32);
    for (size_t i = 0; i < inner.size(); ++i) {
      inner[i] = gates.empty() ? activate(test_.fields, inner[i], {1}, precision_)
                               : activate(test_.fields, gates[i], inner[i], precision_);
    }
    if (!is_finite || !fits(inner, precision_)) sums.clear();
    const Row outputs = down_.times(inner);
    const double factor = on_input ? 1 : weight;
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i].value += factor * outputs[i].value;
      sums[i].squared_error +=
          square(factor) * outputs[i].squared_error + kF32.squared_error(sums[i].value);
    }
  }

 private:
  const ExpertsCase& test_;
  const Precision& precision_;
  Matrix gate_, up_, down_;
};

}  // namespace

std::optional<int64_t> expert_of_slot(const ExpertsCase& test, int64_t token, int64_t slot) {
  int64_t id = test.in["ids"].integer(token, slot);
  if (const Tensor& map = test.in["expert_map"]) {
    if (id < 0 || id >= map.rows) return {};
    id = map.integer(id);
  }
  if (id < 0 || id >= test.projections[1].weight().shape[0]) return {};
  return id;
}

std::vector<Row> reference(const ExpertsCase& test) {
  const kit::StandardFloatMode mode;
  std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>> slots_of;
  test.in["ids"].for_each([&](int64_t token, int64_t slot) {
    if (const auto expert = expert_of_slot(test, token, slot))
      slots_of[*expert].emplace_back(token, slot);
  });
  std::vector<Row> rows(test.tokens(), Row(test.in["hidden_states"].columns));
  for (const auto& [id, slots] : slots_of) {
    const Expert expert(test, id);
    for (const auto& [token, slot] : slots) expert.add_slot(token, slot, rows[token]);
  }
  const Precision& precision = precision_of(test);
  for (Row& row : rows) {
    if (!fits(row, precision)) row.clear();
    for (Estimate& sum : row) {
      if (sum.squared_error != 0) sum.squared_error += precision.squared_error(sum.value);
    }
  }
  return rows;
}

Verdict compare_values(const ExpertsCase& test, const Tensors<moer_experts_args>& got) {
  const Tensor& output = got["output"];
  const std::vector<Row> rows = reference(test);
  double errors = 0;
  double values = 0;
  double allowed = 0;
  int64_t tokens_with_slots = 0;
  for (int64_t token = 0; token < output.rows; ++token) {
    for (int64_t column = 0; column < std::ssize(rows[token]); ++column) {
      const auto [value, squared_error] = rows[token][column];
      const double error = std::abs(output.number(token, column) - value);
      const double bound = kErrorsAllowed * std::sqrt(squared_error);
      if (!(error <= bound)) {
        return {Level::kWrong, mismatch("output", output, token, column,
                                        to_text(value) + " within " + to_text(bound))};
      }
      errors += square(error);
      values += square(value);
      allowed += squared_error;
      if (column == 0 && squared_error != 0) ++tokens_with_slots;
    }
  }
  // The bound on the norm does not hold where a few sums that cancel decide it, or where the
  // activation magnifies rounding.
  const bool is_large =
      tokens_with_slots >= 8 && std::min(output.columns, test.projections[2].inputs()) >= 32;
  const double bound = precision_of(test).norm_bound;
  const bool is_usual = is_large && allowed <= square(2 * bound) * values;
  if (!is_usual || errors <= square(bound) * values) return {Level::kIdentical, ""};
  return {Level::kWrong, "output has a relative error of " + to_text(std::sqrt(errors / values)) +
                             ", wanted under " + to_text(bound)};
}

}  // namespace moe_router::conformance
