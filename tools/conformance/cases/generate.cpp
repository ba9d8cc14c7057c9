#include "cases/generate.hpp"

#include <algorithm>

#include "cases/draw.hpp"
#include "cases/settings.hpp"
#include "cases/values.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::conformance {
namespace {

// Bounds T * E * H, which the reference multiplies one at a time.
constexpr int64_t kGateProductsPerLogit = 10;

class Generator {
 public:
  Generator(uint64_t seed, const CaseOptions& options)
      : random_(seed),
        options_(options),
        test_{.seed = seed,
              .routing =
                  options.routing ? *options.routing : random_settings(random_, options.settings)},
        draw_(random_),
        // Backends keep their fastest path for calls with no extras, so those get their share.
        extras_(random_.one_of({0, 0, 20, 40, 80})) {
    test_.exact_gate = options.exact_gate.value_or(has_exact_gate(seed, options.settings));
    if (seed % 4 == 0) test_.spare_tokens = static_cast<int64_t>(seed % 5000);
  }

  Case make() {
    const bool gated = wants(MOER_USE_HIDDEN_STATES, test_.exact_gate ? 24 : 12) ||
                       (options_.always & MOER_USE_GATE_IN_PLACE) != 0;
    tokens_ = options_.tokens ? *options_.tokens : random_tokens();
    add_given_ids();
    add_placement();
    add_padding();
    add_outputs();
    add_expert_map();
    add_bias();
    add_expert_scale();
    if (gated) {
      add_gate();
    } else {
      in_["logits"] = draw_.matrix(draw_.float_type(), tokens_, kit::logit_columns(routing_));
      fill_logits(random_, test_);
    }
    return std::move(test_);
  }

 private:
  [[nodiscard]] int64_t experts() const { return routing_.num_experts; }
  [[nodiscard]] int64_t shared() const { return routing_.num_fused_shared_experts; }
  [[nodiscard]] int64_t all_ids() const { return routing_.num_physical_experts + shared(); }

  bool wants(moer_uses use, int chance) {
    return (random_.percent(chance) && (options_.uses & use) != 0) || (options_.always & use) != 0;
  }

  // Of two inputs for one job, the one that this case passes, or 0.
  moer_uses either(moer_uses first, moer_uses second, int chance) {
    const moer_uses preferred = random_.one_of({first, second});
    const moer_uses other = (first | second) & ~preferred;
    if (wants(preferred, (options_.always & other) != 0 ? 0 : chance)) return preferred;
    return options_.always & other;
  }

  Tensor index_vector(int64_t size, int64_t low, int64_t high) {
    return draw_.with_indices(draw_.vector(draw_.index_type(), size), low, high);
  }
  // Of ids from 0 to count - 1.
  Tensor id_matrix(int64_t rows, int64_t columns, int64_t count) {
    return draw_.with_indices(draw_.matrix(draw_.index_type(), rows, columns), 0, count - 1);
  }

  int64_t random_tokens() {
    // A row's slots cost about as much as its logits.
    const int64_t cost = experts() + routing_.top_k + shared() + 16;
    const int64_t most = std::max<int64_t>(1, options_.max_logits / cost);
    const int64_t kind = random_.between(0, 99);
    if (kind < 2) return 0;
    if (kind < 10) return 1;
    if (kind < 16) return random_.between(most / 4 + 1, most);  // enough to split among threads
    const int64_t block = int64_t{1} << random_.between(1, 8);
    const int64_t tokens = kind < 60 ? block + random_.between(-1, 1) : random_.between(2, 40);
    const int64_t usual = most / 8 + 1;
    return tokens <= usual ? tokens : random_.between(1, usual);
  }

  void add_given_ids() {
    const moer_uses use = either(MOER_USE_FORCED_IDS, MOER_USE_TOKEN_TABLE, extras_ / 2);
    if (use == MOER_USE_FORCED_IDS) {
      in_["forced_ids"] = id_matrix(tokens_, routing_.top_k, experts());
    } else if (use == MOER_USE_TOKEN_TABLE) {
      const int64_t vocabulary = random_.up_to(300);
      in_["token_to_experts"] = id_matrix(vocabulary, routing_.top_k, experts());
      in_["token_ids"] = index_vector(tokens_, 0, vocabulary - 1);
    }
    if (use != 0 && wants(MOER_USE_FORCED_MASK, 50)) in_["forced_mask"] = draw_.mask(tokens_);
  }

  void add_placement() {
    if (!wants(MOER_USE_PLACEMENT, extras_)) return;
    const int64_t replicas = random_.up_to(random_.percent(90) ? 5 : 40);
    in_["logical_to_physical"] = id_matrix(experts(), replicas, routing_.num_physical_experts);
    in_["replica_count"] = index_vector(experts(), 1, replicas);
    if (wants(MOER_USE_REPLICA_OFFSET, 50)) in_["replica_offset"] = index_vector(1, 0, 1000);
  }

  void add_padding() {
    const moer_uses use = either(MOER_USE_NUM_VALID_TOKENS, MOER_USE_PADDING_MASK, extras_);
    if (use == MOER_USE_NUM_VALID_TOKENS) in_["num_valid_tokens"] = index_vector(1, 0, tokens_);
    if (use == MOER_USE_PADDING_MASK) in_["padding_mask"] = draw_.mask(tokens_);
  }

  void add_outputs() {
    const int64_t width = routing_.top_k + shared();
    out_["weights"] = draw_.matrix(MOER_F32, tokens_, width);
    out_["ids"] =
        draw_.matrix(wants(MOER_USE_I64_IDS, extras_) ? MOER_I64 : MOER_I32, tokens_, width);
    if (wants(MOER_USE_LOGICAL_IDS, extras_)) {
      out_["logical_ids"] = draw_.matrix(MOER_I32, tokens_, routing_.top_k);
    }
    if (wants(MOER_USE_PACKED, extras_) && all_ids() <= MOER_MAX_PACKED_IDS) {
      out_["packed"] = draw_.matrix(MOER_I32, tokens_, width);
    }
    if (wants(MOER_USE_EXPERT_LOAD, extras_)) {
      Tensor& load = out_["expert_load"] = draw_.vector(MOER_I32, routing_.num_physical_experts);
      const int64_t earlier = random_.one_of({0, 100000});
      for (int64_t id = 0; id < load.rows; ++id)
        load.set_integer(id, 0, random_.between(0, earlier));
    }
  }

  // Its values are a rank's own ids, or lie about the limits of `packed` or of i32.
  void add_expert_map() {
    if (!wants(MOER_USE_EXPERT_MAP, extras_ / 2)) return;
    const int64_t limit = random_.one_of<int64_t>({0, 0, MOER_MAX_PACKED_IDS, int64_t{1} << 31});
    in_["expert_map"] = limit == 0
                            ? index_vector(all_ids(), -random_.between(0, all_ids()), all_ids())
                            : index_vector(all_ids(), limit - 4, limit + 1);
    if (wants(MOER_USE_DROPPED_WEIGHT, 60))
      out_["dropped_weight"] = draw_.vector(MOER_F32, tokens_);
  }

  // The range lies among the rows of the bias or just beyond them, and may be empty.
  void add_image_bias(int64_t rows) {
    if (((options_.uses | options_.always) & MOER_USE_IMAGE_BIAS) == 0) return;
    if (!wants(MOER_USE_IMAGE_BIAS, 50)) return;
    in_["bias_index"] = index_vector(tokens_, 0, rows + 1);
    in_["image_bias"] = draw_.vector(draw_.float_type(), experts());
    Tensor& range = in_["image_range"] = draw_.vector(draw_.index_type(), 2);
    range.set_integer(0, 0, random_.between(0, rows));
    range.set_integer(1, 0, range.integer(0) + random_.between(-1, 5));
  }

  void add_bias() {
    const bool some_pick = !(in_["forced_ids"] || in_["token_ids"]) || in_["forced_mask"];
    if (routing_.use_correction_bias == 0 || !(some_pick || random_.percent(50))) return;
    const moer_dtype dtype = random_.percent(50) ? MOER_F32 : draw_.float_type();
    if (wants(MOER_USE_BIAS_INDEX, extras_ / 2)) {
      const int64_t rows = random_.up_to(5);
      in_["correction_bias"] = draw_.matrix(dtype, rows, experts());
      in_["bias_index"] = index_vector(tokens_, 0, rows - 1);
      add_image_bias(rows);
    } else {
      in_["correction_bias"] = draw_.vector(dtype, experts());
    }
    fill_bias(random_, test_);
  }

  void add_expert_scale() {
    if (!wants(MOER_USE_EXPERT_SCALE, extras_)) return;
    in_["expert_scale"] = draw_.vector(draw_.float_type(), experts());
    fill_expert_scale(random_, in_["expert_scale"]);
  }

  void add_gate() {
    const int64_t rows = kit::logit_columns(routing_);
    // Drawing a weight costs about as much as eight rows of products.
    const int64_t affordable = kGateProductsPerLogit * options_.max_logits / ((tokens_ + 8) * rows);
    const int64_t most = std::clamp<int64_t>(affordable, 1, MOER_MAX_HIDDEN_SIZE);
    const int64_t any = random_.up_to(most);
    const int64_t hidden =
        random_.one_of({any, std::min(most, (any + 31) / 32 * 32),
                        std::max<int64_t>(1, most / 64 * 64), random_.between(1, most)});
    in_["hidden_states"] = draw_.matrix(draw_.float_type(), tokens_, hidden);
    const moer_dtype dtype = random_.percent(50) ? in_["hidden_states"].dtype : draw_.float_type();
    in_["gate_weight"] = draw_.matrix(dtype, rows, hidden);
    if (random_.percent(40)) in_["gate_bias"] = draw_.vector(draw_.float_type(), rows);
    if (wants(MOER_USE_LOGITS_OUT, 65)) out_["logits_out"] = draw_.matrix(MOER_F32, tokens_, rows);
    if (random_.percent(30)) test_.gate_form = GateForm::kRefreshed;
    if (wants(MOER_USE_GATE_IN_PLACE, 50)) test_.gate_form = GateForm::kInPlace;
    fill_gate(random_, test_);
  }

  Random random_;
  const CaseOptions& options_;
  Case test_;
  const moer_routing& routing_ = test_.routing;
  Inputs& in_ = test_.in;
  Outputs& out_ = test_.out;
  Draw draw_;
  int extras_;  // the chance of each optional tensor, in percent
  int64_t tokens_ = 0;
};

}  // namespace

moer_routing routing_of(uint64_t seed, moer_settings allowed) {
  Random random(seed);
  return random_settings(random, allowed);
}

bool has_exact_gate(uint64_t seed, moer_settings allowed) {
  return (allowed & MOER_SETTING_EXACT_GATE) != 0 && Random(~seed).percent(50);
}

Case make_case(uint64_t seed, const CaseOptions& options) {
  const kit::StandardFloatMode mode;
  return Generator(seed, options).make();
}

template <>
Case draw_case(uint64_t seed, const CaseOptions& options) {
  return make_case(seed, options);
}

template <>
LogitsCase draw_case(uint64_t seed, const CaseOptions& options) {
  CaseOptions gated = options;
  gated.uses &= MOER_USE_GATE_IN_PLACE;
  gated.always &= MOER_USE_GATE_IN_PLACE;
  gated.always |= MOER_USE_HIDDEN_STATES | MOER_USE_LOGITS_OUT;
  return logits_case(make_case(seed, gated));
}

}  // namespace moe_router::conformance
