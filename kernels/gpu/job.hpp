// The kernel's one argument.
#pragma once

#include "gpu/plan.hpp"
#include "moe_router/kit/batch.hpp"

namespace moe_router::simt {

// A run of a call's rows. Row 0 of batch.logits is the run's first; other tensors are the call's.
struct Job {
  Plan plan;
  int64_t first_row;
  int64_t rows;
  bool bare;  // no padding or placement, and no outputs but k weights and k i32 ids
  kit::Batch batch;
  // After a gate, the kernel adds the bias to batch.logits in place, and copies them out.
  const float* gate_bias;
  kit::View logits_out;
};

// The kind of a router's usual calls.
inline Kind usual_kind(const Plan& plan, const moer_routing& routing) {
  if (plan.full_keys == 0 || routing.logit_softcap != 0.0F) return Kind::kAny;
  if (routing.scoring_func == MOER_SCORING_SIGMOID && routing.use_correction_bias != 0) {
    return Kind::kBiasedSigmoid;
  }
  const bool plain_softmax =
      routing.scoring_func == MOER_SCORING_SOFTMAX && !plan.keys_are_scores && plan.group_size == 0;
  return plain_softmax && routing.renormalize != 0 ? Kind::kRenormalizedSoftmax : Kind::kAny;
}

inline Kind kind_of(const Job& job) {
  const kit::Batch& batch = job.batch;
  const kit::View& bias = batch.correction_bias;
  const bool unusual = job.gate_bias != nullptr || job.logits_out || batch.ids_are_given() ||
                       batch.expert_scale || (bias && (bias.dtype != MOER_F32 || bias.stride != 1));
  return unusual ? Kind::kAny : usual_kind(job.plan, batch.routing);
}

// Restates as constants what kind_of found, so that the compiler drops the other branches.
template <Kind kKind>
MOER_INLINE Job knowing_kind(Job job, int experts) {
  constexpr bool kSigmoid = kKind == Kind::kBiasedSigmoid;
  kit::Batch& batch = job.batch;
  job.gate_bias = nullptr;
  job.logits_out = batch.forced_ids = batch.token_ids = batch.expert_scale = {};
  job.plan.keys_are_scores = kSigmoid;
  batch.routing.num_experts = experts;
  batch.routing.logit_softcap = 0.0F;
  batch.routing.scoring_func = kSigmoid ? MOER_SCORING_SIGMOID : MOER_SCORING_SOFTMAX;
  batch.routing.use_correction_bias = kSigmoid ? 1 : 0;
  batch.correction_bias = {batch.correction_bias.data, 1, MOER_F32};
  if (!kSigmoid) {
    batch.routing.renormalize = 1;
    job.plan.group_size = 0;
  }
  return job;
}

inline bool is_bare(const kit::Batch& batch) {
  return !(batch.num_valid_tokens || batch.padding_mask || batch.replica_count ||
           batch.expert_scale || batch.logical_ids || batch.packed || batch.expert_load) &&
         batch.ids.dtype == MOER_I32 && batch.routing.num_fused_shared_experts == 0;
}

inline kit::View rows_from(kit::View view, int64_t row) {
  view.data = static_cast<char*>(view.data) + row * view.stride * kit::size_of(view.dtype);
  return view;
}

// Calls launch(job) for each run of up to `max_rows` rows, with its logits if the call has any.
template <class Launch>
void for_each_job(const Plan& plan, const moer_routing& routing, const moer_route_args& args,
                  int64_t max_rows, Launch launch) {
  const kit::Batch batch = kit::batch_of(routing, args);
  Job job{plan, 0, 0, is_bare(batch), batch, nullptr, kit::view_of(args.logits_out)};
  for (; job.first_row < job.batch.tokens; job.first_row += job.rows) {
    job.rows = std::min(max_rows, job.batch.tokens - job.first_row);
    if (batch.logits) job.batch.logits = rows_from(batch.logits, job.first_row);
    launch(job);
  }
}

}  // namespace moe_router::simt
