#include "cases/generate.hpp"

#include <algorithm>
#include <limits>

#include "cases/settings.hpp"
#include "cases/values.hpp"
#include "moe_router/kit/float_mode.hpp"

namespace moe_router::conformance {
namespace {

// Bounds T * E * H, which the reference multiplies one at a time.
constexpr int64_t kGateProductsPerLogit = 10;

class Generator {
 public:
  Generator(uint64_t seed, const CaseOptions& options) : random_(seed), options_(options) {
    test_.seed = seed;
    test_.routing = options.routing ? *options.routing : random_settings(random_);
    // Backends keep their fastest path for dense tensors and no extras, so that gets its share.
    extras_ = random_.one_of({0, 0, 20, 40, 80});
    strided_ = random_.one_of({0, 0, 30, 100});
  }

  Case make() {
    const bool gated = wants(MOER_USE_HIDDEN_STATES, 12);
    tokens_ = options_.tokens ? *options_.tokens : random_tokens();
    add_given_ids();
    add_placement();
    add_padding();
    add_outputs();
    add_expert_vectors();
    if (gated) {
      add_gate();
    } else {
      test_.in.logits = matrix(float_type(), tokens_, experts());
      fill_logits(random_, test_);
    }
    return std::move(test_);
  }

 private:
  [[nodiscard]] int64_t experts() const { return test_.routing.num_experts; }

  bool wants(moer_uses use, int chance) {
    return (random_.percent(chance) && (options_.uses & use) != 0) || (options_.always & use) != 0;
  }

  moer_dtype float_type() {
    return random_.one_of({MOER_F32, MOER_F32, MOER_BF16, MOER_BF16, MOER_F16});
  }
  moer_dtype index_type() { return random_.one_of({MOER_I32, MOER_I64}); }

  Tensor matrix(moer_dtype dtype, int64_t rows, int64_t columns) {
    const int64_t gap =
        random_.percent(strided_) ? random_.up_to(std::min<int64_t>(40, 3 * columns)) : 0;
    Tensor tensor = Tensor::matrix(dtype, rows, columns, gap);
    tensor.edge = random_.one_of({Edge::kEndsAtGuard, Edge::kEndsAtGuard, Edge::kEndsAtGuard,
                                  Edge::kStartsAtGuard, Edge::kAligned, Edge::kElementAligned});
    return tensor;
  }

  Tensor vector(moer_dtype dtype, int64_t size) {
    Tensor tensor = matrix(dtype, size, 1);
    tensor.rank = 1;
    return tensor;
  }

  int64_t random_tokens() {
    const moer_routing& routing = test_.routing;
    // A row's slots cost about as much as its logits.
    const int64_t cost = experts() + routing.top_k + routing.num_fused_shared_experts + 16;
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

  // Outside low..high: by one, by the type's whole range, or only in the bits above 16 or 32.
  int64_t stray_index(moer_dtype dtype, int64_t low, int64_t high) {
    const bool wide = dtype == MOER_I64;
    const int64_t largest =
        wide ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int32_t>::max();
    const int64_t wrap = std::max(int64_t{1} << (wide ? 32 : 16), 2 * (high + 1));
    const int64_t inside = random_.between(low, high);
    return random_.one_of<int64_t>(
        {low - 1, -1, high + 1, largest, -largest - 1, inside + wrap, inside - wrap});
  }

  Tensor with_indices(Tensor tensor, int64_t low, int64_t high) {
    const int strays = random_.one_of({0, 0, 3, 20, 70});
    for (int64_t row = 0; row < tensor.rows; ++row) {
      for (int64_t column = 0; column < tensor.columns; ++column) {
        const bool stray = random_.percent(strays);
        tensor.set_integer(
            row, column, stray ? stray_index(tensor.dtype, low, high) : random_.between(low, high));
      }
    }
    return tensor;
  }

  // Of two inputs for one job, the one that this case passes, or 0.
  moer_uses either(moer_uses first, moer_uses second, int chance) {
    const moer_uses preferred = random_.one_of({first, second});
    const moer_uses other = (first | second) & ~preferred;
    if (wants(preferred, (options_.always & other) != 0 ? 0 : chance)) return preferred;
    return options_.always & other;
  }

  void add_given_ids() {
    Inputs& in = test_.in;
    const moer_uses use = either(MOER_USE_FORCED_IDS, MOER_USE_TOKEN_TABLE, extras_ / 2);
    if (use == MOER_USE_FORCED_IDS) {
      in.forced_ids =
          with_indices(matrix(index_type(), tokens_, test_.routing.top_k), 0, experts() - 1);
    } else if (use == MOER_USE_TOKEN_TABLE) {
      const int64_t vocabulary = random_.up_to(300);
      in.token_to_experts =
          with_indices(matrix(index_type(), vocabulary, test_.routing.top_k), 0, experts() - 1);
      in.token_ids = with_indices(vector(index_type(), tokens_), 0, vocabulary - 1);
    }
  }

  void add_placement() {
    if (!wants(MOER_USE_PLACEMENT, extras_)) return;
    const int64_t replicas = random_.up_to(random_.percent(90) ? 5 : 40);
    test_.in.logical_to_physical = with_indices(matrix(index_type(), experts(), replicas), 0,
                                                test_.routing.num_physical_experts - 1);
    test_.in.replica_count = with_indices(vector(index_type(), experts()), 1, replicas);
  }

  void add_padding() {
    const moer_uses use = either(MOER_USE_NUM_VALID_TOKENS, MOER_USE_PADDING_MASK, extras_);
    if (use == MOER_USE_NUM_VALID_TOKENS) {
      test_.in.num_valid_tokens = with_indices(vector(index_type(), 1), 0, tokens_);
    } else if (use == MOER_USE_PADDING_MASK) {
      Tensor& mask = test_.in.padding_mask = vector(MOER_BOOL, tokens_);
      const int padded = random_.one_of({0, 10, 30, 50, 90, 100});
      for (int64_t row = 0; row < tokens_; ++row) {
        mask.set_bits(row, 0, random_.percent(padded) ? random_.one_of({1, 1, 2, 128, 255}) : 0);
      }
    }
  }

  void add_outputs() {
    const moer_routing& routing = test_.routing;
    const int64_t width = routing.top_k + routing.num_fused_shared_experts;
    const bool ids_fit =
        routing.num_physical_experts + routing.num_fused_shared_experts <= MOER_MAX_PACKED_IDS;
    Outputs& out = test_.out;
    out.weights = matrix(MOER_F32, tokens_, width);
    out.ids = matrix(wants(MOER_USE_I64_IDS, extras_) ? MOER_I64 : MOER_I32, tokens_, width);
    if (wants(MOER_USE_LOGICAL_IDS, extras_))
      out.logical_ids = matrix(MOER_I32, tokens_, routing.top_k);
    if (wants(MOER_USE_PACKED, extras_) && ids_fit) out.packed = matrix(MOER_I32, tokens_, width);
    if (wants(MOER_USE_EXPERT_LOAD, extras_)) {
      out.expert_load = vector(MOER_I32, routing.num_physical_experts);
      const int64_t earlier = random_.one_of({0, 100000});
      for (int64_t id = 0; id < out.expert_load.rows; ++id) {
        out.expert_load.set_integer(id, 0, random_.between(0, earlier));
      }
    }
  }

  void add_expert_vectors() {
    if (test_.routing.use_correction_bias != 0 && (!test_.ids_are_given() || random_.percent(50))) {
      test_.in.correction_bias = vector(random_.percent(50) ? MOER_F32 : float_type(), experts());
      fill_bias(random_, test_);
    }
    if (wants(MOER_USE_EXPERT_SCALE, extras_)) {
      test_.in.expert_scale = vector(float_type(), experts());
      fill_expert_scale(random_, test_.in.expert_scale);
    }
  }

  void add_gate() {
    Inputs& in = test_.in;
    // Drawing a weight costs about as much as eight rows of products.
    const int64_t affordable =
        kGateProductsPerLogit * options_.max_logits / ((tokens_ + 8) * experts());
    const int64_t most = std::clamp<int64_t>(affordable, 1, MOER_MAX_HIDDEN_SIZE);
    const int64_t any = random_.up_to(most);
    const int64_t hidden = random_.one_of(
        {any, std::min(most, (any + 31) / 32 * 32), std::max<int64_t>(1, most / 64 * 64)});
    in.hidden_states = matrix(float_type(), tokens_, hidden);
    in.gate_weight =
        matrix(random_.percent(50) ? in.hidden_states.dtype : float_type(), experts(), hidden);
    if (random_.percent(40)) in.gate_bias = vector(float_type(), experts());
    if (wants(MOER_USE_LOGITS_OUT, 65)) test_.out.logits = matrix(MOER_F32, tokens_, experts());
    test_.refresh_gate = random_.percent(30);
    fill_gate(random_, test_);
  }

  Random random_;
  const CaseOptions& options_;
  Case test_;
  int64_t tokens_ = 0;
  int extras_ = 0;   // the chance of each optional tensor, in percent
  int strided_ = 0;  // the chance of gaps in each tensor
};

}  // namespace

moer_routing settings_of(uint64_t seed) {
  Random random(seed);
  return random_settings(random);
}

Case make_case(uint64_t seed, const CaseOptions& options) {
  const kit::StandardFloatMode mode;
  return Generator(seed, options).make();
}

}  // namespace moe_router::conformance
