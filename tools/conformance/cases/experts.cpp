// Seeded cases of `experts`, in every format, layout and activation.
#include <algorithm>
#include <limits>

#include "cases/draw.hpp"
#include "cases/generate.hpp"
#include "cases/typical.hpp"
#include "moe_router/kit/float_mode.hpp"
#include "moe_router/kit/sizes.hpp"
#include "reference/experts.hpp"

namespace moe_router::conformance {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Bounds T * W * H * I, which the reference multiplies one at a time.
constexpr int64_t kProductsPerLogit = 4;
// Drawing an expert's values costs about as much as this many slots.
constexpr int64_t kSlotsPerExpert = 8;

class Generator {
 public:
  Generator(uint64_t seed, const CaseOptions& options)
      : random_(seed),
        draw_(random_),
        options_(options),
        test_{.seed = seed,
              .routing = options.routing.value_or(plain_routing(8, 2, MOER_SCORING_SOFTMAX))} {}

  ExpertsCase make() {
    if (random_.percent(25)) test_.spare_tokens = random_.up_to(2000);
    test_.fields.weights_on_input = random_.percent(15) ? 1 : 0;
    const bool gated = choose_activation();
    const kit::WeightFormat usual = any_format();
    const auto format = [&] { return random_.percent(10) ? any_format() : usual; };
    const std::array formats{format(), format(), format()};
    choose_sizes(is_packed(formats[0]) || is_packed(formats[1]), is_packed(formats[2]));
    add_tokens();

    const int layout = random_.one_of({0, 0, 0, 1, 2, 3, 4, 4, 5});
    const auto add = [&](const kit::WeightFormat& its, int64_t outputs, int64_t inputs) {
      const auto own_layout = static_cast<int>(random_.between(0, 5));
      return projection(its, outputs, inputs, random_.percent(15) ? own_layout : layout);
    };
    test_.projections = {gated ? add(formats[0], intermediate_, hidden_) : Projection{},
                         add(formats[1], intermediate_, hidden_),
                         add(formats[2], hidden_, intermediate_)};
    fill_what_is_read();
    return std::move(test_);
  }

 private:
  static bool is_packed(const kit::WeightFormat& format) {
    return kit::dtype_row(format.dtype).values == 2;
  }

  template <class Table>
  auto any_of(const Table& table) {
    return table[random_.between(0, std::ssize(table) - 1)];
  }

  // Returns whether there is a gate.
  bool choose_activation() {
    const kit::ActivationRow row = any_of(kit::kActivations);
    const auto parameter = [&](kit::Takes takes, std::initializer_list<float> values) {
      const bool given =
          random_.percent(60) ? takes != kit::Takes::kNo : takes == kit::Takes::kRequired;
      return given ? random_.one_of(values) : 0.0F;
    };
    test_.fields.activation = row.activation;
    test_.fields.limit = parameter(row.limit, {0.5F, 1, 1, 4, 7});
    test_.fields.up_limit = parameter(row.up_limit, {0.75F, 2, 25});
    test_.fields.alpha = parameter(row.alpha, {1.702F, 0.5F});
    return random_.percent(70) || row.needs_gate;
  }

  // A published format, or another mix of block and scale type.
  kit::WeightFormat any_format() {
    kit::WeightFormat format = any_of(kit::kWeightFormats);
    if (random_.percent(15)) format.has_multiplier = true;
    if (format.scale_dtype == 0 || random_.percent(60)) return format;
    format.scale_dtype =
        random_.one_of({MOER_F32, MOER_BF16, MOER_F16, MOER_F8_E4M3, MOER_E8M0, 0});
    format.block_outputs = random_.one_of<int64_t>({1, 1, 3, 16, 32, 128, 1000});
    format.block_inputs = random_.one_of<int64_t>({16, 32, 48, 64, 128, 100001});
    if (format.scale_dtype == 0) format.block_outputs = format.block_inputs = 0;
    // Without one, these could not bring the weights down to their usual size.
    if (format.scale_dtype == 0 || format.scale_dtype == MOER_F8_E4M3) format.has_multiplier = true;
    return format;
  }

  // Often at or beside a multiple of a vector or a tile.
  int64_t any_size(int64_t most) {
    const int64_t multiple = random_.one_of({16, 32, 64}) * random_.up_to(12);
    const int64_t size = random_.one_of({multiple, multiple, multiple + random_.between(-2, 2),
                                         random_.up_to(700), random_.up_to(5000)});
    return size <= most ? size : random_.between(1, std::max<int64_t>(most, 1));
  }

  void choose_sizes(bool even_hidden, bool even_intermediate) {
    width_ = random_.one_of<int64_t>({1, 2, 2, 3, 4, 8, random_.up_to(20)});
    if (random_.percent(1)) width_ = 0;
    experts_ = random_.one_of<int64_t>({1, 2, 3, 6, 8, random_.up_to(40)});
    tokens_ = random_.one_of<int64_t>({1, 1, random_.up_to(8), random_.between(2, 40),
                                       random_.between(2, 40), random_.up_to(300)});
    if (random_.percent(4)) tokens_ = random_.between(500, 6000);
    if (random_.percent(2)) tokens_ = 0;
    if (random_.percent(3)) experts_ = random_.one_of<int64_t>({257, MOER_MAX_PLAN_EXPERTS});
    tokens_ = options_.tokens.value_or(tokens_);
    const int64_t slots = tokens_ * width_;
    const int64_t cost = slots + kSlotsPerExpert * std::min(slots, experts_) + experts_;
    const int64_t entries = std::max<int64_t>(kProductsPerLogit * options_.max_logits / cost, 1);
    hidden_ = any_size(std::max<int64_t>(entries / random_.one_of({1, 16, 32, 64}), 2));
    intermediate_ = any_size(entries / hidden_);
    if (random_.percent(50)) std::swap(hidden_, intermediate_);
    if (even_hidden) hidden_ = kit::round_up(hidden_, 2);
    if (even_intermediate) intermediate_ = kit::round_up(intermediate_, 2);
  }

  void add_tokens() {
    const moer_dtype dtype = random_.one_of({MOER_F32, MOER_BF16, MOER_BF16, MOER_F16});
    // Large inputs reach the clamps, and overflow a careless exponential.
    const float deviation = random_.percent(85) ? 1.0F : dtype == MOER_F16 ? 4.0F : 60.0F;
    Tensor& hidden = test_.in["hidden_states"] = draw_.matrix(dtype, tokens_, hidden_);
    hidden.for_each([&](int64_t token, int64_t column) {
      hidden.set_number(token, column, deviation * random_.normal());
    });
    if (tokens_ > 1 && random_.percent(15)) {
      const int64_t token = random_.between(0, tokens_ - 1);
      hidden.set_number(token, random_.between(0, hidden_ - 1), kNan);
    }
    test_.out["output"] = draw_.matrix(dtype, tokens_, hidden_);
    test_.in["weights"] = draw_.matrix(draw_.float_type(), tokens_, width_);

    int64_t last_id = experts_ - 1;
    if (random_.percent(25)) {
      last_id = random_.between(0, 2 * experts_);
      test_.in["expert_map"] =
          draw_.with_indices(draw_.vector(draw_.index_type(), last_id + 1), -1, experts_ - 1);
    }
    const int64_t first_id = random_.percent(10) ? last_id : 0;  // one expert takes every slot
    test_.in["ids"] =
        draw_.with_indices(draw_.matrix(draw_.index_type(), tokens_, width_), first_id, last_id);
  }

  // 0 is dense. 1 and 2 are halves of a concatenated or an interleaved matrix, 3 and 4 the same
  // transposed, and 5 has gaps, and strides that are negative or 0.
  Stack laid_out(const Stack& dense, int layout, bool may_transpose) {
    if (!dense) return dense;
    const auto [experts, outputs, inputs] = dense.shape;
    const int64_t both = 2 * outputs * inputs;
    Axes strides = dense.strides;
    if ((layout == 3 || layout == 4) && !may_transpose) layout -= 2;
    if (layout == 1) strides = {both, inputs, 1};
    if (layout == 2) strides = {both, 2 * inputs, 1};
    if (layout == 3) strides = {both, 1, random_.one_of({outputs, 2 * outputs})};
    if (layout == 4) strides = {both, 2, 2 * outputs};
    if (layout == 5) {
      const int64_t line = inputs + random_.between(0, 3);
      strides = {(outputs * line + 1) * random_.one_of({1, 1, -1, 0}),
                 line * random_.one_of({1, 1, -1}), 1};
    }
    Stack stack = Stack::strided(dense.memory.dtype, dense.rank, dense.shape, strides);
    stack.memory.edge = draw_.vector(MOER_BOOL, 0).edge;
    return stack;
  }

  Projection projection(const kit::WeightFormat& format, int64_t outputs, int64_t inputs,
                        int layout) {
    Projection made = dense_projection(format, experts_, outputs, inputs);
    if (random_.percent(35))
      made.bias() = Stack::dense(draw_.float_type(), 2, {experts_, outputs, 1});
    made.weight() = laid_out(made.weight(), layout, kit::holds(kit::kFloat, format.dtype));
    made.scales() = laid_out(made.scales(), layout, true);
    made.bias() = laid_out(made.bias(), layout, false);
    // Experts that share a multiplier would not get the sizes that their other values were drawn
    // for.
    made.multiplier() = laid_out(made.multiplier(), std::min(layout, 1), false);
    return made;
  }

  // An expert without slots, and an empty slot's weight, stay NaN.
  void fill_what_is_read() {
    std::vector<bool> is_filled(experts_);
    Tensor& weights = test_.in["weights"];
    weights.for_each([&](int64_t token, int64_t slot) {
      const auto expert = expert_of_slot(test_, token, slot);
      weights.set_number(token, slot, expert ? 1.25F * random_.uniform() - 0.25F : kNan);
      if (!expert || is_filled[*expert]) return;
      is_filled[*expert] = true;
      for (Projection& each : test_.projections) {
        if (each) fill_expert(random_, each, *expert);
      }
    });
  }

  Random random_;
  Draw draw_;
  const CaseOptions& options_;
  ExpertsCase test_;
  int64_t tokens_ = 0;
  int64_t width_ = 0;
  int64_t experts_ = 0;
  int64_t hidden_ = 0;
  int64_t intermediate_ = 0;
};

}  // namespace

template <>
ExpertsCase draw_case(uint64_t seed, const CaseOptions& options) {
  const kit::StandardFloatMode mode;
  return Generator(seed, options).make();
}

std::string heading(const ExpertsCase& test) {
  const moer_experts_args& fields = test.fields;
  std::string text = std::string("experts, ") + kit::activation_row(fields.activation).name;
  if (fields.limit != 0) text += ", limit " + to_text(fields.limit);
  if (fields.up_limit != 0) text += ", up_limit " + to_text(fields.up_limit);
  if (fields.alpha != 0) text += ", alpha " + to_text(fields.alpha);
  if (fields.weights_on_input != 0) text += ", weights_on_input";
  for (size_t i = 0; i < test.projections.size(); ++i) {
    if (!test.projections[i]) continue;
    text.append("\n  ").append(kit::Operation<moer_experts_args>::kProjections[i].name);
    text.append(": " + test.projections[i].describe());
  }
  return text;
}

}  // namespace moe_router::conformance
