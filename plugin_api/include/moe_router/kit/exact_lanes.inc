// The arithmetic that makes every backend agree, written once for a float or a vector of floats.
//
// This file has no include guard, so that vector code can include it inside its own namespace and
// target attributes. Scalar and GPU code includes exact.hpp. `L` supplies the operations that
// kit::ScalarLanes lists, each rounded exactly as IEEE 754 says. Compile without contraction and
// without fast-math.
template <class L>
struct ExactLanes {
  using V = typename L::Value;

  // NaN and -inf become the lowest finite float, and +inf the highest.
  static MOER_INLINE V clean(V z) {
    return clamp(z, ::moe_router::kit::kLowest, ::moe_router::kit::kHighest);
  }

  // cap * tanh(z / cap).
  static MOER_INLINE V softcap(V z, float cap) {
    return L::mul(L::all(cap), tanh(L::div(z, L::all(cap))));
  }

  // exp(x) for x <= 0; 0 where that is below 1e-38.
  static MOER_INLINE V exp(V x) {
    const Reduced reduced = reduce<1>(L::above(x, L::all(-88.0F)));
    return L::mul(mantissa(reduced), reduced.power);
  }

  // Needs no cleaned z. At -89 the power of two is +inf, and the result 0.
  static MOER_INLINE V sigmoid(V z) {
    const Reduced reduced = reduce<-1>(clamp(z, -89.0F, 30.0F));
    return L::div(L::all(1.0F), L::fma(mantissa(reduced), reduced.power, L::all(1.0F)));
  }

  static MOER_INLINE V sqrtsoftplus(V z) {
    // Below -20, log1p(exp(z)) rounds to exp(z), whose root outlives its underflow.
    const V far = L::all(-20.0F);
    const V e = exp(L::if_less(z, far, L::mul(z, L::all(0.5F)), L::minus_abs(z)));
    return L::if_less(z, far, e, L::sqrt(L::add(L::above(z, L::all(0.0F)), log1p(e))));
  }

  // The score of `scoring_func: none`.
  static MOER_INLINE V given_score(V z) { return clamp(z, 0.0F, 1e30F); }

  // The score of every scoring function but softmax and sparsemixer.
  static MOER_INLINE V score(moer_scoring_func scoring_func, V z) {
    if (scoring_func == MOER_SCORING_SIGMOID) return sigmoid(z);
    return scoring_func == MOER_SCORING_SQRTSOFTPLUS ? sqrtsoftplus(z) : given_score(z);
  }

  // Softmax is softmax_term(z, highest z) times softmax_factor(the terms' ordered sum).
  static MOER_INLINE V softmax_term(V z, V highest) { return exp(L::sub(z, highest)); }
  static MOER_INLINE V softmax_factor(V sum) { return L::div(L::all(1.0F), sum); }

  // The key of `bias_target: logits`, from a cleaned z and bias.
  static MOER_INLINE V biased_logit(V z, V bias) { return clean(L::add(z, bias)); }

  // With renormalize_epsilon 0 this stands in for score(): scores that could underflow are all
  // scaled up alike. `highest` is the highest z among the terms.
  static MOER_INLINE V ratio_term(moer_scoring_func scoring_func, V z, V highest) {
    const V s = score(scoring_func, z);
    if (scoring_func == MOER_SCORING_NONE) {
      return L::if_less(highest, L::all(0x1p-60F), L::mul(s, L::all(0x1p100F)), s);
    }
    // Below -20, sigmoid rounds to exp(z) and sqrtsoftplus to exp(z / 2).
    const V slope = L::all(scoring_func == MOER_SCORING_SIGMOID ? 1.0F : 0.5F);
    return L::if_less(highest, L::all(-20.0F), exp(L::mul(L::sub(z, highest), slope)), s);
  }

  // An expert's term in sparsemixer's softmax for the pick whose logit is `picked`: 0 where the
  // mask takes it out. L::div must be right over the whole range here, with 0 / 0 giving NaN.
  static MOER_INLINE V mixer_term(V z, V picked, V highest, float jitter_epsilon) {
    const V magnitude = L::sub(L::all(0.0F), L::minus_abs(z));
    const V gap = L::div(L::sub(picked, z), L::above(magnitude, picked));
    return L::if_less(L::all(2 * jitter_epsilon), gap, L::all(0.0F), softmax_term(z, highest));
  }

  // A pick's weight, before expert_scale. `sum` is the ordered sum of the picked scores. Only a sum
  // of 0 with an epsilon of 0 meets the floor, and its weights are 0.
  static MOER_INLINE V weight(const moer_routing& routing, V s, V sum) {
    if (routing.renormalize != 0) {
      s = L::div(s, L::above(L::add(sum, L::all(routing.renormalize_epsilon)), L::all(1e-20F)));
    }
    return L::mul(s, L::all(routing.routed_scaling_factor));
  }

  // Adding 0 turns -0 into +0.
  static MOER_INLINE V scaled(V weight, V expert_scale) {
    const V held = L::zero_if_nan(expert_scale);
    return L::add(L::mul(weight, clamp(held, -1e4F, 1e4F)), L::all(0.0F));
  }

  // log(1 + e) for e in 0..1, as 2 atanh(e / (2 + e)) by its Taylor series.
  static MOER_INLINE V log1p(V e) {
    const V t = L::div(e, L::add(L::all(2.0F), e));
    // The floor changes no result, and keeps slow subnormals out of the series.
    const V floored = L::above(t, L::all(1e-9F));
    const V u = L::mul(floored, floored);
    V series = L::all(2.0F / 15);
    series = L::fma(series, u, L::all(2.0F / 13));
    series = L::fma(series, u, L::all(2.0F / 11));
    series = L::fma(series, u, L::all(2.0F / 9));
    series = L::fma(series, u, L::all(2.0F / 7));
    series = L::fma(series, u, L::all(2.0F / 5));
    series = L::fma(series, u, L::all(2.0F / 3));
    return L::mul(t, L::fma(series, u, L::all(2.0F)));
  }

  static MOER_INLINE V tanh(V x) {
    const V one = L::all(1.0F);
    const V exponent = L::mul(L::minus_abs(x), L::all(2.0F));
    const Reduced reduced = reduce<1>(L::above(exponent, L::all(-30.0F)));
    const V power = reduced.power;
    const V rest = L::mul(reduced.series, reduced.r);
    const V e = L::fma(power, rest, power);
    const V e_minus_1 = L::fma(power, rest, L::sub(power, one));
    // 1 - 2e / (1 + e) cancels near 0, and (1 - e) / (1 + e) rounds worse near 1.
    const V turn = L::all(-1.25F);
    const V top = L::if_less(exponent, turn, L::add(e, e), e_minus_1);
    const V ratio = L::div(top, L::add(one, e));
    return L::with_sign_of(L::if_less(exponent, turn, L::sub(one, ratio), ratio), x);
  }

 private:
  // An exponential as power * (1 + r * series).
  struct Reduced {
    V power;
    V r;
    V series;
  };

  static MOER_INLINE V clamp(V x, float low, float high) {
    return L::below(L::above(x, L::all(low)), L::all(high));
  }

  static MOER_INLINE V mantissa(const Reduced& reduced) {
    return L::fma(reduced.series, reduced.r, L::all(1.0F));
  }

  // Splits exp(kSign * x), for kSign * x from -88 (where `power` is 0) to 89 (where it is +inf).
  template <int kSign>
  static MOER_INLINE Reduced reduce(V x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // floats near it are whole; 127 is f32's bias
    constexpr float kLog2E = 0x1.715476p0F;
    constexpr float kLn2 = 0x1.62e430p-1F;
    constexpr float kLn2Rest = -0x1.05c610p-29F;  // ln 2 - kLn2
    const V shifted = L::fma(x, L::all(kSign * kLog2E), L::all(kRounder));
    const V n = L::sub(shifted, L::all(kRounder));
    const V r = L::fma(n, L::all(-kSign * kLn2Rest), L::fma(n, L::all(-kSign * kLn2), x));
    // (exp(r) - 1) / r for |r| <= ln 2 / 2: Taylor's series to r^6, whose last term Chebyshev's
    // T6 folds into the others. With a = (ln 2 / 2)^2: r^6 = 3a/2 r^4 - 9a^2/16 r^2 + a^3/32.
    constexpr double kA = 0.12011325347955035;
    constexpr auto kFourth = static_cast<float>(1.0 / 120 + 1.5 * kA / 5040);
    constexpr auto kSecond = static_cast<float>(1.0 / 6 - 0.5625 * kA * kA / 5040);
    V series = L::all(1.0F / 720);
    series = L::fma(series, r, L::all(kSign * kFourth));
    series = L::fma(series, r, L::all(1.0F / 24));
    series = L::fma(series, r, L::all(kSign * kSecond));
    series = L::fma(series, r, L::all(0.5F));
    return {L::to_exponent(shifted), r, L::fma(series, r, L::all(kSign * 1.0F))};
  }
};
