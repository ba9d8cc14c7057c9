// The selection kernel's argument.
#pragma once

#include "gpu/gate/sums.hpp"
#include "gpu/select/layout.hpp"
#include "moe_router/kit/route_batch.hpp"

namespace moe_router::simt {

// Consecutive tokens of a call. batch.logits starts at the first of them, and every other tensor at
// the call's token 0.
struct SelectJob {
  SelectLayout layout;
  int64_t first_token;
  int64_t tokens;
  int32_t tokens_per_block;  // any further warps only help to finish the gate
  bool plain_stores;         // see kPlainStoresHandle
  kit::Batch batch;
  // After a gate, the kernel first turns these into logits.
  GateSums sums;
  kit::View logits_out;
};

// The token that a warp routes.
struct Token {
  int64_t index;  // in the call
  uint32_t* scratch;
  kit::View logits, bias;  // vectors, in global or shared memory
};

// The job, with what holds for every call of its kind restated as constants, so that the compiler
// drops the other branches.
template <Kind kKind>
MOER_INLINE SelectJob with_constants_of(SelectJob job, int experts) {
  constexpr bool kSigmoid = kKind == Kind::kBiasedSigmoid;
  kit::Batch& batch = job.batch;
  batch.forced_ids = batch.token_ids = batch.expert_scale = batch.bias_index = {};
  batch.routing.shared_weight_func = MOER_SHARED_WEIGHT_CONSTANT;
  job.layout.ratio_terms = false;
  job.layout.keys_are_scores = kSigmoid;
  batch.routing.num_experts = experts;
  batch.routing.logit_softcap = 0.0F;
  batch.routing.scoring_func = kSigmoid ? MOER_SCORING_SIGMOID : MOER_SCORING_SOFTMAX;
  batch.routing.use_correction_bias = kSigmoid ? 1 : 0;
  batch.correction_bias = {batch.correction_bias.data, 1, MOER_F32};
  if (!kSigmoid) {
    batch.routing.renormalize = 1;
    job.layout.group_size = 0;
  }
  return job;
}

}  // namespace moe_router::simt
