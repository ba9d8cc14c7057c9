// From logits to picks with the keys in registers. Settings are tested outside the unrolled loops:
// without branches between them, a lane's keys overlap in the pipeline.
#pragma once

#include "gpu/select/register_keys.hpp"

namespace moe_router::simt {

template <WarpLike Warp, int kKeys, bool kFull>
class RegisterPicker {
 public:
  static constexpr int kSlots = 1;

  // Starts the loads of the logits and the bias, and waits for neither.
  MOER_DEVICE RegisterPicker(const Warp& warp, const SelectJob& job, Token token)
      : warp_(warp), job_(job), token_(token) {
    const kit::Batch& batch = job.batch;
    const bool all_forced = batch.all_forced();
    if (all_forced && !needs_whole_softmax(job)) return;
    load(token.logits, 1, logit_bits_);
    if (batch.routing.use_correction_bias != 0 && !all_forced) load_bias();
  }

  // Leaves the ids unset if they are `given`.
  [[nodiscard]] MOER_DEVICE Picks<kSlots> pick(bool given) const {
    const kit::Batch& batch = job_.batch;
    float z[kKeys];
    clean(token_.logits.dtype, logit_bits_, z);
    Picks<kSlots> picks{};
    float scores[kKeys] = {};
    if (job_.layout.keys_are_scores || needs_whole_softmax(job_)) picks.softmax = score(z, scores);
    if (given) return picks;

    if (job_.layout.keys_are_scores) {
      clean(token_.bias.dtype, bias_bits_, z);
      each([&](int j) { z[j] += scores[j]; });
    } else if (batch.routing.use_correction_bias != 0) {
      // The scores' registers are free, and another array would spill.
      each([&](int j) { scores[j] = z[j]; });
      clean(token_.bias.dtype, bias_bits_, z);
      each([&](int j) { z[j] = Exact::biased_logit(scores[j], z[j]); });
    }
    RegisterKeys<Warp, kKeys, kFull> keys(warp_, job_, token_.scratch, [&](int j) {
      return holds(j) ? kit::ordered_bits(z[j]) : kOut;
    });
    if (job_.layout.group_size != 0) keys.keep_groups();

    // The scores replace the keys in shared memory, where each slot's lane can look its own up.
    picks.scored = job_.layout.keys_are_scores && !job_.layout.ratio_terms &&
                   batch.routing.scoring_func != MOER_SCORING_SOFTMAX;
    uint32_t* kept = token_.scratch + keys_offset(kWidth);
    if (picks.scored)
      each([&](int j) { kept[j * kWidth + warp_.lane()] = kit::bits_of(scores[j]); });
    warp_.sync_warp();
    picks.ids[0] = keys.pick();
    if (picks.scored) picks.scores[0] = kit::float_of(kept[larger(picks.ids[0], 0)]);
    return picks;
  }

 private:
  static constexpr int kWidth = Warp::kWidth;

  template <class Step>
  static MOER_DEVICE void each(Step step) {
    unrolled<kKeys>(step);
  }

  [[nodiscard]] MOER_DEVICE bool holds(int j) const {
    return kFull || warp_.lane() < job_.batch.routing.num_experts - j * kWidth;
  }

  MOER_DEVICE void load(const kit::View& vector, int64_t stride, uint32_t (&bits)[kKeys]) const {
    with_elements(vector, [&](auto* elements) {
      const auto* own = elements + warp_.lane() * stride;
      each([&](int j) { bits[j] = holds(j) ? own[j * kWidth * stride] : 0U; });
    });
  }

  // With a constant stride the loads share one address register.
  MOER_DEVICE void load_bias() {
    if (token_.bias.stride == 1) {
      load(token_.bias, 1, bias_bits_);
    } else {
      load(token_.bias, token_.bias.stride, bias_bits_);
    }
  }

  static MOER_DEVICE void clean(moer_dtype dtype, const uint32_t (&bits)[kKeys],
                                float (&values)[kKeys]) {
    widen(dtype, bits, values);
    each([&](int j) { values[j] = Exact::clean(values[j]); });
  }

  MOER_DEVICE Softmax score(const float (&z)[kKeys], float (&scores)[kKeys]) const {
    const moer_routing& routing = job_.batch.routing;
    each([&](int j) { scores[j] = z[j]; });
    if (routing.logit_softcap != 0.0F) {
      one_by_one(scores, [&](float value) { return Exact::softcap(value, routing.logit_softcap); });
    }
    if (routing.scoring_func == MOER_SCORING_SOFTMAX) return softmax(scores);
    bool moderate = true;
    each([&](int j) { moderate &= is_moderate(routing.scoring_func, scores[j]); });
    if (moderate && routing.scoring_func == MOER_SCORING_SIGMOID) {
      each([&](int j) { scores[j] = ModerateExact<Warp>::sigmoid(scores[j]); });
    } else if (moderate && routing.scoring_func == MOER_SCORING_SQRTSOFTPLUS) {
      each([&](int j) { scores[j] = ModerateExact<Warp>::sqrtsoftplus(scores[j]); });
    } else {
      one_by_one(scores, [&](float value) { return Exact::score(routing.scoring_func, value); });
    }
    return {};
  }

  // For functions that branch, which unrolling would only make long. Rotates the array: indexing it
  // would spill to local memory.
  template <class Function>
  static MOER_DEVICE void one_by_one(float (&values)[kKeys], Function function) {
    MOER_NO_UNROLL
    for (int done = 0; done < kKeys; ++done) {
      const float result = function(values[0]);
      unrolled<kKeys - 1>([&](int j) { values[j] = values[j + 1]; });
      values[kKeys - 1] = result;
    }
  }

  MOER_DEVICE Softmax softmax(float (&values)[kKeys]) const {
    float highest = kit::kLowest;
    each([&](int j) { highest = larger(highest, holds(j) ? values[j] : kit::kLowest); });
    highest = highest_of(warp_, highest);
    OrderedSum<Warp> sum;
    each([&](int j) {
      const float term = Exact::softmax_term(values[j], highest);
      values[j] = holds(j) ? term : 0.0F;
      sum.add(j, values[j]);
    });
    const float factor = Exact::softmax_factor(sum.total(warp_, job_.batch.routing.num_experts));
    each([&](int j) { values[j] *= factor; });
    return {highest, factor};
  }

  const Warp& warp_;
  const SelectJob& job_;
  Token token_;
  uint32_t logit_bits_[kKeys] = {};
  uint32_t bias_bits_[kKeys] = {};
};

}  // namespace moe_router::simt
