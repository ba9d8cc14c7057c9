// The host's side of selection: which kernel serves a call, and its launches.
#pragma once

#include <algorithm>

#include "gpu/elements.hpp"
#include "gpu/queue.hpp"
#include "gpu/select/kernel.hpp"
#include "gpu/select/served.hpp"
#include "moe_router/kit/batch.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

// What all of a call's launches share.
struct SelectCall {
  SelectJob job;
  bool usual;  // the kernel of the router's Kind handles it
};

class Selector {
 public:
  // It serves queues of this type alone.
  template <QueueLike Queue>
  Selector(std::type_identity<Queue> /*queue*/, const moer_routing& routing)
      : routing_(routing), layout_(layout_for<Queue>(routing)), usual_kind_(usual_kind<Queue>()) {}

  [[nodiscard]] const moer_routing& routing() const { return routing_; }
  [[nodiscard]] const SelectLayout& layout() const { return layout_; }

  // Calls use(kernel) with the kernel for the router's usual calls, or with the one for any call.
  template <QueueLike Queue, class Use>
  void with_kernel(bool usual, Use use) const {
    const Kind kind = usual ? usual_kind_ : Kind::kAny;
    const int keys =
        kind == Kind::kAny ? layout_.keys_per_lane : routing_.num_experts / Queue::kWidth;
    Queue::SelectKernels::each([&](auto kernel) {
      if (kernel.kKind == kind && kernel.kKeys == keys) use(kernel);
    });
  }

  template <QueueLike Queue>
  void load(const Queue& queue) const {
    const auto load_one = [&]<class Kernel>(Kernel) { queue.template load<Kernel>(); };
    with_kernel<Queue>(false, load_one);
    if (usual_kind_ != Kind::kAny) with_kernel<Queue>(true, load_one);
  }

  [[nodiscard]] SelectCall call_of(const moer_route_args& args) const {
    const moer_uses uses = kit::uses_of(args);
    const bool plain_stores =
        (uses & ~kPlainStoresHandle) == 0 && routing_.num_fused_shared_experts == 0;
    const kit::View bias = kit::view_of(args.correction_bias);
    // Four warps fill a multiprocessor's schedulers; fewer where their scratch would pass 32 KiB.
    const int tokens_per_block = std::clamp(8192 / layout_.scratch_words, 1, 4);
    return {{layout_,
             0,
             0,
             tokens_per_block,
             plain_stores,
             kit::batch_of(routing_, args),
             {},
             kit::view_of(args.logits_out)},
            (uses & ~kKindsHandle.uses) == 0 &&
                (!bias || (bias.dtype == MOER_F32 && bias.stride == 1))};
  }

  // `logits` are those of the call's tokens from `first_token` on.
  template <QueueLike Queue>
  void route_logits(const Queue& queue, SelectCall call, int64_t first_token,
                    const Matrix& logits) const {
    SelectJob& job = call.job;
    job.first_token = first_token;
    job.tokens = logits.rows;
    job.batch.logits = logits.view;
    const bool adds_parts = job.sums.parts > 1;
    if (adds_parts) job.tokens_per_block = 1;
    const Grid grid{
        kit::divide_up(job.tokens, job.tokens_per_block),
        adds_parts ? threads_for<Queue>(logits.columns) : job.tokens_per_block * Queue::kWidth,
        job.tokens_per_block * job.layout.scratch_words};
    with_kernel<Queue>(call.usual,
                       [&]<class Kernel>(Kernel) { queue.template launch<Kernel>(grid, job); });
  }

  template <QueueLike Queue>
  void route_sums(const Queue& queue, SelectCall call, int64_t first_token, int64_t tokens,
                  const GateSums& sums) const {
    if (sums.parts > 1 || sums.bias || call.job.logits_out) {
      call.job.sums = sums;
      if (layout_.keys_per_lane != kGeneral) {
        call.job.layout.scratch_words += kit::round_up(sums.columns, Queue::kWidth);
      }
    }
    route_logits(queue, call, first_token, {sums.first_part, tokens, sums.columns});
  }

 private:
  template <QueueLike Queue>
  static int fewest_keys(int needed) {
    int fewest = kGeneral;
    Queue::SelectKernels::each([&](auto kernel) {
      if (fewest == kGeneral && kernel.kKind == Kind::kAny && kernel.kKeys >= needed) {
        fewest = kernel.kKeys;
      }
    });
    return fewest;
  }

  template <QueueLike Queue>
  static SelectLayout layout_for(const moer_routing& routing) {
    constexpr int kWidth = Queue::kWidth;
    const int experts = routing.num_experts;
    const int groups = routing.num_expert_group;
    // With groups of one, the best k experts are among the kept groups anyway.
    const bool grouped = routing.topk_group < groups && groups < experts;

    SelectLayout layout{};
    layout.keys_are_scores = kit::keys_are_scores(routing);
    layout.ratio_terms = kit::weighs_ratio_terms(routing);
    if (grouped) layout.group_size = experts / groups;
    if (routing.top_k <= kWidth && (!grouped || groups <= kWidth)) {
      layout.keys_per_lane = fewest_keys<Queue>(kit::divide_up(experts, kWidth));
    }
    if (layout.keys_per_lane == kGeneral) {
      layout.scratch_words = kit::round_up(scratch_index(experts) + (grouped ? groups : 0), kWidth);
      return layout;
    }
    layout.scratch_words = logits_offset(kWidth, layout.keys_per_lane);
    if (grouped) {
      layout.group_divisor = Divisor::of(layout.group_size);
      while ((groups << (layout.group_lanes_log2 + 1)) <= kWidth) ++layout.group_lanes_log2;
      layout.group_keys_per_lane = kit::divide_up(layout.group_size, 1 << layout.group_lanes_log2);
    }
    return layout;
  }

  [[nodiscard]] Kind kind_of_settings() const {
    if ((kit::settings_of(routing_) & ~kKindsHandle.settings) != 0) return Kind::kAny;
    if (routing_.logit_softcap != 0.0F) return Kind::kAny;
    if (routing_.scoring_func == MOER_SCORING_SIGMOID && routing_.use_correction_bias != 0) {
      return Kind::kBiasedSigmoid;
    }
    const bool plain_softmax = routing_.scoring_func == MOER_SCORING_SOFTMAX &&
                               !layout_.keys_are_scores && layout_.group_size == 0;
    return plain_softmax && routing_.renormalize != 0 ? Kind::kRenormalizedSoftmax : Kind::kAny;
  }

  // The settings' kind, if the queue has a kernel for it whose lanes the experts and groups fill.
  template <QueueLike Queue>
  [[nodiscard]] Kind usual_kind() const {
    const bool even_groups =
        layout_.group_size == 0 || Queue::kWidth % routing_.num_expert_group == 0;
    if (layout_.keys_per_lane == kGeneral || !even_groups) return Kind::kAny;
    const Kind kind = kind_of_settings();
    bool compiled = false;
    Queue::SelectKernels::each([&](auto kernel) {
      compiled |= kernel.kKind == kind && kernel.kKeys * Queue::kWidth == routing_.num_experts;
    });
    return compiled ? kind : Kind::kAny;
  }

  moer_routing routing_;
  SelectLayout layout_;
  Kind usual_kind_;
};

// For a backend whose warps may have 16 or 32 lanes.
template <template <int> class Queue>
Selector selector_for(int width, const moer_routing& routing) {
  return width == 16 ? Selector(std::type_identity<Queue<16>>{}, routing)
                     : Selector(std::type_identity<Queue<32>>{}, routing);
}

}  // namespace moe_router::simt
