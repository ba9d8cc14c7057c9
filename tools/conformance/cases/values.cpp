#include "cases/values.hpp"

#include <algorithm>
#include <limits>

#include "moe_router/kit/floats.hpp"
#include "reference/route.hpp"

namespace moe_router::conformance {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// One value for each expert: a row of a matrix, or a vector.
class Line {
 public:
  explicit Line(Tensor& tensor, int64_t row = 0)
      : tensor_(tensor), row_(row), size_(is_vector() ? tensor.rows : tensor.columns) {}

  // Without the columns from `size` on.
  [[nodiscard]] Line first(int64_t size) const {
    Line part = *this;
    part.size_ = size;
    return part;
  }

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] float get(int64_t i) const { return tensor_.number(row(i), column(i)); }
  [[nodiscard]] uint64_t bits(int64_t i) const { return tensor_.bits(row(i), column(i)); }
  void set(int64_t i, float value) const { tensor_.set_number(row(i), column(i), value); }
  void set_bits(int64_t i, uint64_t bits) const { tensor_.set_bits(row(i), column(i), bits); }

  template <class Value>
  void fill(Value value) const {
    for (int64_t i = 0; i < size(); ++i) set(i, value(i));
  }

 private:
  [[nodiscard]] bool is_vector() const { return tensor_.rank == 1; }
  [[nodiscard]] int64_t row(int64_t i) const { return is_vector() ? i : row_; }
  [[nodiscard]] int64_t column(int64_t i) const { return is_vector() ? 0 : i; }

  Tensor& tensor_;
  int64_t row_;
  int64_t size_;
};

std::vector<Line> lines_of(Tensor& tensor) {
  std::vector<Line> lines;
  if (tensor.bytes.empty()) return lines;
  for (int64_t row = 0; row < (tensor.rank == 2 ? tensor.rows : 1); ++row)
    lines.emplace_back(tensor, row);
  return lines;
}

// Values at which a format, a clamp or a scoring function changes its behaviour.
float special(Random& random) {
  const float value = random.one_of({kNan,   kNan,   kInfinity, kit::kHighest, 0.0F,  0.0F,  1e-45F,
                                     1e-39F, 6e-8F,  1.0F,      17.0F,         20.0F, 87.0F, 88.8F,
                                     104.0F, 174.0F, 1e4F,      65504.0F,      1e30F, 2e38F});
  return random.percent(50) ? -value : value;
}

void fill_normal(Random& random, const Line& line, float mean, float deviation) {
  line.fill([&](int64_t) { return mean + deviation * random.normal(); });
}

// Within `ulps` of `bits`, in the line's own format.
void set_near(Random& random, const Line& line, int64_t i, uint64_t bits, int64_t ulps) {
  line.set_bits(i, bits + random.between(-ulps, ulps));
}

int64_t random_ulps(Random& random) {
  return random.one_of<int64_t>({0, 1, 3, random.up_to(1 << 17)});
}

void sprinkle_specials(Random& random, const Line& line) {
  for (int64_t left = random.up_to(line.size()); left > 0; --left) {
    const float value = special(random);
    line.set(random.between(0, line.size() - 1), value);
  }
}

// ---- Kinds of row ----

void usual(Random& random, const Line& line) { fill_normal(random, line, 0, 1); }

void scaled(Random& random, const Line& line) {
  const float mean = random.one_of({0.0F, 0.0F, 0.0F, -2.0F, 3.0F, -5.0F, 8.0F, -12.0F});
  fill_normal(random, line, mean, random.power_of_two(-10, 5));
}

void saturated(Random& random, const Line& line) {
  const float mean =
      random.one_of({16.0F, 30.0F, -20.0F, -45.0F, -86.0F, -104.0F, -174.0F, 1e3F, -1e4F});
  fill_normal(random, line, mean, random.power_of_two(-3, 4));
}

void any_magnitude(Random& random, const Line& line) {
  fill_normal(random, line, 0, random.power_of_two(-149, 125));
}

void probabilities(Random& random, const Line& line) {
  line.fill([&](int64_t) { return random.uniform(); });
}

void few_values(Random& random, const Line& line) {
  const int64_t reach = random.up_to(16);
  const float step = random.power_of_two(-4, 1);
  line.fill([&](int64_t) { return static_cast<float>(random.between(-reach, reach)) * step; });
}

void all_equal(Random& random, const Line& line) {
  const float value = random.one_of({random.normal(), special(random), kNan});
  line.fill([&](int64_t) { return value; });
}

void ramp(Random& random, const Line& line) {
  const float span = random.power_of_two(-12, 6);
  const float step = (random.percent(50) ? span : -span) / static_cast<float>(line.size());
  const float start = random.normal();
  line.fill([&](int64_t i) { return start + step * static_cast<float>(i); });
}

void ulps_apart(Random& random, const Line& line) {
  line.set(0, random.one_of({random.normal(), 4 * random.normal(), special(random)}));
  const uint64_t centre = line.bits(0);
  const int64_t ulps = random_ulps(random);
  for (int64_t i = 0; i < line.size(); ++i) set_near(random, line, i, centre, ulps);
}

void zeros(Random& random, const Line& line) {
  const float other = random.one_of({0.0F, -1.0F, 1e-45F, -1e-40F, 6e-8F});
  line.fill([&](int64_t) { return random.one_of({0.0F, -0.0F, -0.0F, other}); });
}

void with_specials(Random& random, const Line& line) {
  usual(random, line);
  sprinkle_specials(random, line);
}

// A few live experts, often fewer than k.
void masked(Random& random, const Line& line) {
  line.fill([&](int64_t) { return random.one_of({kNan, -kInfinity, -kInfinity, kit::kLowest}); });
  for (int64_t left = random.up_to(16); left > 0; --left) {
    const float value = random.normal();
    line.set(random.between(0, line.size() - 1), value);
  }
}

void any_bits(Random& random, const Line& line) {
  for (int64_t i = 0; i < line.size(); ++i) line.set_bits(i, random.bits());
}

// The winners share a vector lane, or lie side by side at one end.
void peaks(Random& random, const Line& line) {
  usual(random, line);
  const int64_t step = random.one_of({1, 1, 2, 4, 8, 16, 32, 64});
  const bool from_end = random.percent(50);
  int64_t left = random.up_to(96);
  for (int64_t i = random.between(0, step - 1); i < line.size() && left-- > 0; i += step) {
    line.set(from_end ? line.size() - 1 - i : i, 5 + random.uniform());
  }
}

// Sums of their products lose different bits in each order.
void mixed_magnitudes(Random& random, const Line& line) {
  line.fill([&](int64_t) {
    const float scale = random.power_of_two(-10, 5);
    return scale * random.normal();
  });
}

// Subnormal, or with subnormal products.
void tiny(Random& random, const Line& line) {
  fill_normal(random, line, 0, random.one_of({0x1p-18F, 0x1p-68F, 0x1p-130F}));
}

using Kind = void (*)(Random&, const Line&);

Kind random_kind(Random& random) {
  return random.one_of<Kind>({usual, usual, usual, usual, scaled, scaled, scaled, saturated,
                              any_magnitude, probabilities, few_values, all_equal, ramp, ulps_apart,
                              zeros, with_specials, masked, any_bits, peaks});
}

// ---- Near ties ----

std::vector<float> finite_values(const Line& line) {
  std::vector<float> values;
  for (int64_t i = 0; i < line.size(); ++i) {
    values.push_back(std::fmin(std::fmax(line.get(i), kit::kLowest), kit::kHighest));
  }
  return values;
}

// Moves some logits to within a few ulp of the k-th highest.
void crowd_the_cut(Random& random, const Line& line, int top_k) {
  const uint64_t cut = line.bits(best_first(finite_values(line))[top_k - 1]);
  const int64_t ulps = random_ulps(random);
  for (int64_t left = random.up_to(4 * top_k + 8); left > 0; --left) {
    set_near(random, line, random.between(0, line.size() - 1), cut, ulps);
  }
}

// Makes each group a near copy of the first.
void repeat_first_group(Random& random, const Line& line, int groups, int64_t ulps) {
  const int64_t size = line.size() / groups;
  for (int64_t i = size; i < line.size(); ++i) set_near(random, line, i, line.bits(i % size), ulps);
}

// Sets biases that bring unlike scores of the first row to nearly one key, so that the least error
// in a score changes the picks. The other rows become variations of the first.
void level_keys(Random& random, Case& test) {
  const ScoredRow scored = score_row(test, test.in["logits"], 0);
  const bool on_logits = test.routing.bias_target == MOER_BIAS_ON_LOGITS;
  const std::vector<float>& scores = on_logits ? scored.cleaned : scored.scores;
  const Line bias(test.in["correction_bias"], bias_row(test, 0));
  const float key = random.one_of({0.0F, 0.5F, 1.0F, 1.0F, -1.0F, 7.0F, random.uniform()});
  const float spread = random.power_of_two(-27, -5);
  const int64_t contenders = random.one_of<int64_t>(
      {bias.size(), 2 * test.routing.top_k, random.up_to(bias.size()) + test.routing.top_k});
  bias.fill([&](int64_t i) {
    const float behind = random.between(1, bias.size()) <= contenders ? 0.0F : random.uniform();
    return key - scores[i] - behind + spread * random.normal();
  });
  const Line first(test.in["logits"], 0);
  for (int64_t row = 1; row < test.tokens(); ++row) {
    const Line line(test.in["logits"], row);
    const float noise = random.power_of_two(-24, -4);
    const int lowered = random.one_of({0, 0, 50, 90});
    line.fill([&](int64_t i) {
      const float drop = random.percent(lowered) ? 1.0F : 0.0F;
      return first.get(i) - drop + noise * random.normal();
    });
  }
}

// The sign of a NaN that arithmetic makes depends on the CPU.
void settle_nans(const Line& line) {
  for (int64_t i = 0; i < line.size(); ++i) {
    if (std::isnan(line.get(i))) line.set(i, kNan);
  }
}

// Moves some logits to within a few ulp of where sparsemixer's mask begins, below the best two.
void crowd_the_mask(Random& random, const Line& line, float jitter_epsilon) {
  const std::vector<float> values = finite_values(line);
  const std::vector<int32_t> order = best_first(values);
  for (size_t rank = 2; rank < std::min<size_t>(order.size(), 12); ++rank) {
    const float picked = values[order[random.between(0, 1)]];
    const float share = 1 - 2 * jitter_epsilon;
    const float edge = picked > 0 || share <= 0 ? picked * share : picked / share;
    line.set(order[rank], edge);
    set_near(random, line, order[rank], line.bits(order[rank]), 2);
  }
}

void fill_bias_line(Random& random, const Line& line, int groups) {
  switch (random.between(0, 11)) {
    case 0:
    case 1:
    case 2: fill_normal(random, line, 0, 0.05F); break;
    case 3: fill_normal(random, line, 0, random.power_of_two(-30, 3)); break;
    case 4: fill_normal(random, line, 7, random.one_of({0.1F, 0.1F, 1e-3F, 1e-6F})); break;
    case 5: fill_normal(random, line, random.one_of({-0.5F, -1.0F, -2.0F, -7.0F}), 0.1F); break;
    case 6:
      fill_normal(random, line, random.one_of({100.0F, -1e3F, 1e5F, 1e7F, -3e38F, 3e38F}), 0.1F);
      break;
    case 7: fill_normal(random, line, random.one_of({0.0F, 0.0F, -3.0F, 0.25F}), 0); break;
    case 8:
      fill_normal(random, line, 0, 0.05F);
      sprinkle_specials(random, line);
      break;
    default: random_kind(random)(random, line);
  }
  if (groups > 1 && random.percent(25))
    repeat_first_group(random, line, groups, random.one_of({0, 0, 2}));
}

}  // namespace

void fill_bias(Random& random, Case& test) {
  for (Tensor* bias : {&test.in["correction_bias"], &test.in["image_bias"]}) {
    for (const Line& line : lines_of(*bias)) {
      fill_bias_line(random, line, test.routing.num_expert_group);
    }
  }
}

void fill_logits(Random& random, Case& test) {
  const moer_routing& routing = test.routing;
  const Kind kind = random_kind(random);
  const int strays = random.one_of({0, 0, 10, 100});
  const int crowded = random.one_of({0, 30, 100});
  for (int64_t row = 0; row < test.tokens(); ++row) {
    const Line whole(test.in["logits"], row);
    (random.percent(strays) ? random_kind(random) : kind)(random, whole);
    if (!random.percent(crowded)) continue;
    const Line line = whole.first(routing.num_experts);
    if (routing.scoring_func == MOER_SCORING_SPARSEMIXER && random.percent(60)) {
      crowd_the_mask(random, line, routing.jitter_epsilon);
    } else if (routing.num_expert_group > 1 && random.percent(50)) {
      repeat_first_group(random, line, routing.num_expert_group, random_ulps(random));
    } else {
      crowd_the_cut(random, line, routing.top_k);
    }
  }
  if (test.in["correction_bias"] && test.tokens() > 0 && random.percent(30)) {
    level_keys(random, test);
    for (int64_t row = 1; row < test.tokens(); ++row) settle_nans(Line(test.in["logits"], row));
  }
}

void fill_expert_scale(Random& random, Tensor& scale) {
  fill_normal(random, Line(scale), 1, random.one_of({0.1F, 2.0F, 1e4F}));
  if (random.percent(40)) sprinkle_specials(random, Line(scale));
}

void fill_factors(Random& random, Tensor& left, Tensor& right) {
  const auto fill = [&](Tensor& tensor, Kind kind, int strays) {
    for (const Line& line : lines_of(tensor)) {
      (random.percent(strays) ? random_kind(random) : kind)(random, line);
    }
  };
  const Kind kind = random.one_of<Kind>({usual, usual, usual, few_values, mixed_magnitudes, tiny});
  const int strays = random.one_of({0, 0, 2, 30});
  fill(left, kind, strays);
  fill(right, kind == tiny && random.percent(50) ? usual : kind, strays);
}

void fill_gate(Random& random, Case& test) {
  Inputs& in = test.in;
  const auto fill = [&](Tensor& tensor, float scale) {
    // Eighths up to 1 fit every type, and 65536 of their products sum exactly in 24 bits.
    const bool in_eighths = !test.out["logits_out"] && !test.exact_gate;
    for (const Line& line : lines_of(tensor)) {
      line.fill([&](int64_t) {
        return scale *
               (in_eighths ? static_cast<float>(random.between(-8, 8)) / 8 : random.normal());
      });
    }
  };
  if (test.exact_gate && random.percent(50)) {
    fill_factors(random, in["hidden_states"], in["gate_weight"]);
  } else {
    const auto width = static_cast<double>(in["gate_weight"].columns);
    fill(in["hidden_states"], 1);
    fill(in["gate_weight"], std::ldexp(1.0F, -std::ilogb(width) / 2));
  }
  fill(in["gate_bias"], 1);
  // Padded rows of real batches hold NaN, which must not reach their neighbours.
  for (int64_t row = 0; row < test.tokens(); ++row) {
    if (is_padding(test, row)) Line(in["hidden_states"], row).fill([](int64_t) { return kNan; });
  }
}

}  // namespace moe_router::conformance
