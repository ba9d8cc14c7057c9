// Which kernel serves a router, and how that kernel lays out a row.
#pragma once

#include <algorithm>
#include <type_traits>

#include "moe_router/kit/exact.hpp"
#include "moe_router/kit/sizes.hpp"

namespace moe_router::simt {

// What a kernel takes for granted. A launch of few rows costs the length of one warp's path, so the
// two commonest kinds of call get kernels without the branches that they never take. Both need
// experts that fill the lanes' registers; job.hpp has their other conditions.
enum class Kind {
  kAny,
  kBiasedSigmoid,
  kRenormalizedSoftmax,
};

// The keys that a lane holds in registers; the general kernel keeps them in scratch.
constexpr int kGeneral = 0;

template <int kKeysPerLane, Kind kKindOfCall = Kind::kAny>
struct Kernel {
  static constexpr int kKeys = kKeysPerLane;
  static constexpr Kind kKind = kKindOfCall;
};

template <int... kKeys>
struct Sizes {};
using AnySizes = Sizes<2, 4, 8, 16, 32, kGeneral>;
using FullSizes = Sizes<2, 4, 8, 12, 16>;

// Where the general kernel keeps a key. The gaps spread runs of neighbours over the memory banks.
MOER_INLINE int scratch_index(int expert) {
  return expert + static_cast<int>(static_cast<unsigned>(expert) / 32);
}

// The register kernels' scratch, in words from its start: a list of two 64-bit entries per lane,
// an id per lane, and then a word per key.
MOER_INLINE constexpr int ids_offset(int width) { return 4 * width; }
MOER_INLINE constexpr int keys_offset(int width) { return 5 * width; }
constexpr int kScratchAlignment = 16;

// expert * Plan::group_reciprocal >> kReciprocalBits is exact up to 2^10 experts.
constexpr int kReciprocalBits = 20;

struct Plan {
  int32_t keys_per_lane;  // of the kernel for any call
  int32_t full_keys;      // one of FullSizes if the experts and groups fill the lanes, else 0
  int32_t scratch_words;  // per warp
  int32_t group_size;     // 0 where groups cannot change the picks
  int32_t group_reciprocal;
  int32_t team_bits;   // 2^team_bits lanes score a group together
  int32_t team_share;  // the keys that each of them reads
  bool keys_are_scores;
};

using kit::divide_up;
using kit::round_up;

template <int... kKeys>
int fewest_keys(Sizes<kKeys...> /*sizes*/, int needed) {
  for (const int keys : {kKeys...}) {
    if (keys >= needed) return keys;
  }
  return kGeneral;
}

// A backend that compiles fewer kernels than AnySizes names its own, which end in kGeneral.
template <class Compiled = AnySizes>
Plan plan_for(const moer_routing& routing, int width) {
  const int experts = routing.num_experts;
  const int groups = routing.num_expert_group;
  // With groups of one, the best k experts are among the kept groups anyway.
  const bool grouped = routing.topk_group < groups && groups < experts;
  const int keys = divide_up(experts, width);

  Plan plan{};
  plan.keys_are_scores = kit::keys_are_scores(routing);
  if (grouped) plan.group_size = experts / groups;
  if (routing.top_k <= width && (!grouped || groups <= width)) {
    plan.keys_per_lane = fewest_keys(Compiled{}, keys);
  }
  if (plan.keys_per_lane == kGeneral) {
    plan.scratch_words = round_up(scratch_index(experts) + (grouped ? groups : 0), width);
    return plan;
  }
  plan.scratch_words = keys_offset(width) + plan.keys_per_lane * width;
  if (grouped) {
    plan.group_reciprocal = divide_up(1 << kReciprocalBits, plan.group_size);
    while ((groups << (plan.team_bits + 1)) <= width) ++plan.team_bits;
    plan.team_share = divide_up(plan.group_size, 1 << plan.team_bits);
  }
  if (fewest_keys(FullSizes{}, keys) * width == experts && (!grouped || width % groups == 0)) {
    plan.full_keys = keys;
  }
  return plan;
}

// Four warps fill a multiprocessor's schedulers; fewer where their scratch would pass 32 KiB.
constexpr int kMaxWarpsPerBlock = 4;
inline int warps_per_block(const Plan& plan) {
  return std::clamp(8192 / plan.scratch_words, 1, kMaxWarpsPerBlock);
}

namespace detail {

template <Kind kKind, int... kKeys, class Use>
void with_size(Sizes<kKeys...> /*sizes*/, int keys, Use& use) {
  ((keys == kKeys ? use(Kernel<kKeys, kKind>{}) : void()), ...);
}

}  // namespace detail

// Calls use(Kernel<...>) with the kernel that serves every call of this plan.
template <class Compiled = AnySizes, class Use>
void with_kernel(const Plan& plan, Use use) {
  detail::with_size<Kind::kAny>(Compiled{}, plan.keys_per_lane, use);
}

// The same for calls of one kind.
template <class Use>
void with_kernel(const Plan& plan, Kind kind, Use use) {
  if (kind == Kind::kBiasedSigmoid) {
    detail::with_size<Kind::kBiasedSigmoid>(FullSizes{}, plan.full_keys, use);
  } else if (kind == Kind::kRenormalizedSoftmax) {
    detail::with_size<Kind::kRenormalizedSoftmax>(FullSizes{}, plan.full_keys, use);
  } else {
    with_kernel(plan, use);
  }
}

}  // namespace moe_router::simt
