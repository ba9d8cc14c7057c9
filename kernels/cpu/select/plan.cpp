#include "cpu/select/plan.hpp"

#include <bit>

#include "moe_router/kit/sizes.hpp"

namespace moe_router::simd {
namespace {

constexpr int kMaxLocalCounts = 2 * MOER_MAX_EXPERTS;

using kit::round_up;

}  // namespace

Plan::Plan(const moer_routing& routing, int lanes)
    : list_size(static_cast<int>(std::bit_ceil(static_cast<unsigned>(routing.top_k)))),
      drops_groups(routing.topk_group < routing.num_expert_group),
      group_size(routing.num_experts / routing.num_expert_group),
      group_size_inverse((1U << kInverseBits) / group_size + 1),
      candidates(routing.topk_group * group_size),
      padded(round_up(candidates, list_size * lanes)),
      key_stride(padded + lanes),
      row_stride(round_up(routing.num_experts, lanes) + lanes),
      group_stride(round_up(routing.num_expert_group, lanes)),
      sums_all(routing.scoring_func == MOER_SCORING_SOFTMAX && routing.renormalize == 0),
      counts_locally(routing.num_physical_experts <= kMaxLocalCounts),
      scratch_size(0) {
  const auto reserve = [this](int words) {
    const size_t offset = scratch_size;
    scratch_size += round_up<size_t>(words * sizeof(int32_t), kScratchAlignment);
    return offset;
  };
  bias = reserve(row_stride);
  row = reserve(row_stride + kRowSlack);
  scores = reserve(row_stride);
  all_keys = reserve(drops_groups ? lanes * row_stride : 0);
  group_keys = reserve(drops_groups ? lanes * group_stride : 0);
  group_order =
      reserve(routing.num_expert_group > kMaxCountedGroups ? routing.num_expert_group : 0);
  group_shifts = reserve(drops_groups ? lanes * routing.topk_group : 0);
  keys = reserve(lanes * key_stride);
  load = reserve(counts_locally ? routing.num_physical_experts + 1 : 0);
}

}  // namespace moe_router::simd
