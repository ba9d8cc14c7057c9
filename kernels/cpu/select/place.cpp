// Placement (EPLB) for a tile's picks.
#include "cpu/select/plan.hpp"

#include <algorithm>
#include <array>

namespace moe_router::simd {
namespace {

constexpr int64_t kMaxFastCount = 256;

// 2^64 / (i + 1), rounded up: with it, two multiplications give a 32-bit remainder exactly
// (Lemire, Kaser and Kurz, "Faster remainder by direct computation").
constexpr auto kInverses = [] {
  std::array<uint64_t, kMaxFastCount> inverses{};
  for (uint64_t i = 0; i < inverses.size(); ++i) inverses[i] = UINT64_MAX / (i + 1) + 1;
  return inverses;
}();

[[gnu::noinline, gnu::cold]] int32_t place_any(const kit::Batch& batch, int64_t token,
                                               int32_t logical) {
  return batch.place(token, logical);
}

// Batch::place has the rule. This is its usual case with no division and no test of a type.
template <class Table, class Count>
void place_rows(const kit::Batch& batch, const int64_t* tokens, int count, int32_t* ids,
                int stride) {
  const auto* table = batch.logical_to_physical.row<Table>(0);
  const auto* counts = batch.replica_count.row<Count>(0);
  const int64_t table_stride = batch.logical_to_physical.stride;
  const auto physical = static_cast<uint64_t>(batch.routing.num_physical_experts);
  const int top_k = batch.routing.top_k;
  for (int row = 0; row < count; ++row, ids += stride) {
    const uint64_t dividend = batch.replica_turn(tokens[row]);
    const bool fast_path = dividend <= UINT32_MAX && batch.replica_count.stride == 1;
    const uint64_t most = fast_path ? std::min(batch.max_replicas, kMaxFastCount) : 0;
    for (int32_t* id = ids; id != ids + top_k; ++id) {
      const int64_t logical = *id;
      if (logical < 0) continue;
      if (const auto replicas = static_cast<uint64_t>(counts[logical]); replicas - 1 < most)
          [[likely]] {
        const auto replica =
            static_cast<int64_t>(__uint128_t{kInverses[replicas - 1] * dividend} * replicas >> 64);
        const Table found = table[logical * table_stride + replica];
        *id =
            static_cast<uint64_t>(found) < physical ? static_cast<int32_t>(found) : kit::kNoExpert;
      } else {
        *id = place_any(batch, tokens[row], *id);
      }
    }
  }
}

}  // namespace

void place(const kit::Batch& batch, const int64_t* tokens, int count, int32_t* ids, int stride) {
  constexpr std::array kByType{place_rows<int32_t, int32_t>, place_rows<int32_t, int64_t>,
                               place_rows<int64_t, int32_t>, place_rows<int64_t, int64_t>};
  const int index = (batch.logical_to_physical.dtype == MOER_I64 ? 2 : 0) +
                    (batch.replica_count.dtype == MOER_I64 ? 1 : 0);
  kByType[index](batch, tokens, count, ids, stride);
}

}  // namespace moe_router::simd
