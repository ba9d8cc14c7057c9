// The selection kernel: the steps of docs/routing.md in order, a tile of rows at a time.
// It is compiled once per instruction set, and within that once per power of two of top_k.
#include "cpu/select/emit.hpp"
#include "cpu/select/groups.hpp"
#include "cpu/select/keys.hpp"
#include "cpu/select/pick.hpp"
#include "cpu/select/weigh.hpp"
#include "moe_router/kit/float_mode.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {
namespace {

// Fills the parts of scratch that all tiles share: the bias, and the padding after the keys.
HWY_NOINLINE void prepare_scratch(const Tile& tile, int64_t rows) {
  if (kit::keys_are_scores(tile.batch.routing)) prepare_bias(tile);
  if (tile.plan.candidates == tile.plan.padded) return;
  for (int row = 0; row < std::min<int64_t>(rows, kLanes); ++row) {
    for (int i = tile.plan.candidates / kLanes * kLanes; i < tile.plan.padded; i += kLanes) {
      hn::Store(hn::Set(kInts, kNoKey), kInts, tile.keys(row) + i);
    }
  }
}

MOER_INLINE void find_candidates(Tile& tile) {
  const Plan& plan = tile.plan;
  if (!plan.drops_groups) return make_keys(tile, tile.keys(0), plan.key_stride);
  make_keys(tile, tile.at<int32_t>(plan.all_keys), plan.row_stride);
  keep_groups(tile);
}

HWY_NOINLINE void take_given_ids(Tile& tile, int list_size, int32_t* ids) {
  for (int row = 0; row < tile.count; ++row) {
    for (int slot = 0; slot < list_size; ++slot) {
      const bool routed = slot < tile.batch.routing.top_k;
      *ids++ = routed ? tile.batch.given_id(tile.tokens[row], slot) : kit::kNoExpert;
    }
    if (tile.plan.sums_all) sum_softmax(tile, row);
  }
}

template <int K>
HWY_NOINLINE void route_tile(Tile& tile, const LoadCounter& load) {
  Picks<K> picks;
  if (tile.batch.ids_are_given()) {
    take_given_ids(tile, K, picks.ids);
  } else {
    find_candidates(tile);
    pick(tile, picks);
    if (tile.plan.drops_groups) {
      for (int row = 0; row < tile.count; ++row) positions_to_ids(tile, row, picks.ids + row * K);
    }
  }
  weigh(tile, picks);
  emit(tile, picks, load);
}

template <int K>
void select_rows(const Plan& plan, const kit::Batch& batch, const kit::View& logits, int64_t first,
                 int64_t count, std::byte* scratch) {
  const kit::StandardFloatMode float_mode;
  Tile tile(plan, batch, scratch, logits.dtype);
  if (!batch.ids_are_given()) prepare_scratch(tile, count);
  const LoadCounter load(tile, count);

  const bool has_padding = batch.num_valid_tokens || batch.padding_mask;
  const int64_t row_bytes = logits.stride * kit::size_of(logits.dtype);
  for (int64_t done = 0; done < count;) {
    int row = 0;
    for (; row < kLanes && done < count; ++done) {
      if (has_padding && batch.is_padding(first + done)) {
        emit_padding(batch, first + done);
        continue;
      }
      tile.tokens[row] = first + done;
      tile.logits[row++] = static_cast<const std::byte*>(logits.data) + done * row_bytes;
    }
    tile.count = row;
    if (row > 0) route_tile<K>(tile, load);
  }
}

template <int K = 1>
SelectRows* for_list_size(int list_size) {
  if constexpr (K < MOER_MAX_TOP_K) {
    if (list_size > K) return for_list_size<2 * K>(list_size);
  }
  return select_rows<K>;
}

}  // namespace

extern const Kernel kKernel{kLanes, for_list_size<>};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
