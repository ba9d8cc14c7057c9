// The selection kernel: the steps of docs/routing.md in order, a tile of rows at a time.
// It is compiled once per instruction set, and a tile's steps once per power of two of top_k.
#include "cpu/select/emit.hpp"
#include "cpu/select/groups.hpp"
#include "cpu/select/keys.hpp"
#include "cpu/select/pick.hpp"
#include "cpu/select/screen.hpp"
#include "cpu/select/weigh.hpp"
#include "moe_router/kit/float_mode.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::simd::MOER_ISA {
namespace {

// Fills the parts of scratch that all tiles share: the bias, and the padding after the keys.
MOER_INLINE void prepare_scratch(const Tile& tile, int64_t rows) {
  if (tile.plan.keyed_by != Keys::kLogits) load_bias(tile.batch, 0, tile.at<float>(tile.plan.bias));
  if (tile.plan.candidates == tile.plan.padded) return;
  for (int row = 0; row < std::min<int64_t>(rows, kLanes); ++row) {
    for (int i = tile.plan.candidates / kLanes * kLanes; i < tile.plan.padded; i += kLanes) {
      hn::Store(hn::Set(kInts, kNoKey), kInts, tile.keys(row) + i);
    }
  }
}

HWY_NOINLINE void take_given_ids(Tile& tile, int list_size, int32_t* ids) {
  for (int row = 0; row < tile.count; ++row) {
    for (int slot = 0; slot < list_size; ++slot) {
      const bool routed = slot < tile.batch.routing.top_k;
      *ids++ = routed ? tile.batch.given_id(tile.tokens[row], slot) : kit::kNoExpert;
    }
  }
  sum_softmax_for_weights(tile);
}

// Takes the ids and scores that the screen found, and moves the rows that it left open past the
// tile's count.
template <int K>
HWY_NOINLINE void take_shortlist(Tile& tile, RowBits open, Picks<K>& picks) {
  const Shortlist shortlist(tile);
  for (int slot = tile.batch.routing.top_k; slot < K; ++slot) {
    shortlist.ids[slot] = hn::Set(kInts, kit::kNoExpert);
  }
  by_row<K>(shortlist.ids, tile.count,
            [&](int offset, Ints ids) MOER_LAMBDA { hn::Store(ids, kInts, picks.ids + offset); });
  by_row<K>(shortlist.scores, tile.count, [&](int offset, Ints scores) MOER_LAMBDA {
    hn::Store(hn::BitCast(kFloats, scores), kFloats, picks.values + offset);
  });
  while (open != 0) {
    tile.is_dense = false;
    const int row = std::bit_width(open) - 1;
    const int last = --tile.count;
    open ^= RowBits{1} << row;
    std::swap(tile.tokens[row], tile.tokens[last]);
    std::swap(tile.logits[row], tile.logits[last]);
    std::memmove(picks.ids + row * K, picks.ids + last * K, K * sizeof(int32_t));
    std::memmove(picks.values + row * K, picks.values + last * K, K * sizeof(float));
  }
}

// `open` is what Screen::pick returned, for a screened tile.
template <int K>
HWY_NOINLINE void route_tile(Tile& tile, RowBits open, const LoadCounter& load) {
  Picks<K>& picks = *tile.at<Picks<K>>(tile.plan.picks);
  Values known = Values::kNone;
  if (tile.method == Method::kExact) {
    make_keys(tile);
    if (tile.plan.drops_groups) keep_groups(tile, nullptr);
    known = pick(tile, picks);
    if (tile.plan.drops_groups) positions_to_ids(tile, K, picks.ids);
  } else if (tile.method == Method::kScreened) {
    take_shortlist(tile, open, picks);
    known = Values::kScores;
  } else {
    take_given_ids(tile, K, picks.ids);
  }
  weigh(tile, picks, known);
  if (tile.batch.routing.shared_weight_func == MOER_SHARED_WEIGHT_SIGMOID) weigh_shared(tile);
  emit(tile, picks, load);
}

// Sorts a run of rows into a tile for each method, and routes each tile as it fills.
class Rows {
 public:
  MOER_INLINE Rows(const Plan& plan, const kit::Batch& batch, const kit::View& logits,
                   int64_t first, int64_t count, std::byte* scratch)
      : plain_({plan, batch, scratch, logits.dtype, logits.stride * kit::size_of(logits.dtype)},
               batch.all_forced() ? Method::kGiven : Method::kExact),
        forced_(plain_, Method::kGiven),
        load_(plain_, count),
        logits_(static_cast<const std::byte*>(logits.data)),
        next_(first),
        end_(first + count) {}

  MOER_INLINE void route() {
    if (plain_.method == Method::kExact) {
      prepare_scratch(plain_, end_ - next_);
      if (end_ - next_ >= plain_.plan.min_screened_rows) route_screened();
    }
    do {
      fill(plain_);
      flush(plain_);
    } while (next_ < end_);
    flush(forced_);
    load_.finish();
  }

 private:
  // Takes a row that `tile` is not for, and says whether it did.
  MOER_INLINE bool divert(const Tile& tile, int64_t token, const void* logits) {
    const kit::Batch& batch = tile.batch;
    if (batch.is_padding(token)) {
      emit_padding(batch, token);
    } else if (tile.method != Method::kGiven && batch.is_forced(token)) {
      add(forced_, token, logits);
    } else if (tile.method == Method::kScreened && batch.bias_row(token) != 0) {
      add(plain_, token, logits);  // the screen is readied for one bias
    } else {
      return false;
    }
    return true;
  }

  // Adds the next rows until the tile is full.
  MOER_INLINE void fill(Tile& tile) {
    const kit::Batch& batch = tile.batch;
    const bool rows_differ =
        batch.num_valid_tokens || batch.padding_mask || batch.forced_mask || batch.bias_index;
    int row = tile.count;
    int64_t token = next_;
    const std::byte* logits = logits_;
    for (const int64_t end = end_, step = tile.row_bytes; row < kLanes && token < end;
         ++token, logits += step) {
      if (rows_differ && divert(tile, token, logits)) continue;
      tile.tokens[row] = token;
      tile.logits[row++] = logits;
    }
    tile.is_dense = tile.count == 0 && row == kLanes && token - next_ == kLanes;
    tile.count = row;
    next_ = token;
    logits_ = logits;
  }

  MOER_INLINE void route_tile(Tile& tile, RowBits open) {
    for_size(tile.plan.list_size, []<int K> { return &MOER_ISA::route_tile<K>; })(tile, open,
                                                                                  load_);
  }

  MOER_INLINE void flush(Tile& tile) {
    if (tile.count > 0) route_tile(tile, 0);
    tile.count = 0;
  }

  HWY_NOINLINE void add(Tile& tile, int64_t token, const void* logits) {
    tile.is_dense = false;
    tile.tokens[tile.count] = token;
    tile.logits[tile.count] = logits;
    if (++tile.count == kLanes) flush(tile);
  }

  // Returns how many rows it left open. Those join the exact tile.
  MOER_INLINE int screen_tile(const Screen& screen, Tile& tile) {
    const int count = tile.count;
    const RowBits open = count < tile.plan.min_screened_rows ? tile.all_rows() : screen.pick(tile);
    if (open == tile.all_rows()) {
      tile.count = 0;
    } else {
      route_tile(tile, open);
    }
    for (int row = tile.count; row < count; ++row) add(plain_, tile.tokens[row], tile.logits[row]);
    return count - std::exchange(tile.count, 0);
  }

  HWY_NOINLINE void route_screened() {
    // After a tile that the screen mostly left open, this many go straight to the exact method.
    constexpr int kSkippedTiles = 32;
    Screen screen;
    if (!passes_only<kScreened.uses>(plain_.batch) || !screen.prepare(plain_)) return;
    Tile tile(plain_, Method::kScreened);
    while (end_ - next_ >= tile.plan.min_screened_rows) {
      fill(tile);
      if (screen_tile(screen, tile) <= kLanes / 2) continue;
      for (int i = 0; i < kSkippedTiles && next_ < end_; ++i) {
        fill(plain_);
        flush(plain_);
      }
    }
  }

  Tile plain_;   // for the rows that are not screened
  Tile forced_;  // for the forced ones among others
  LoadCounter load_;
  const std::byte* logits_;  // of row next_
  int64_t next_;
  int64_t end_;
};

void select_rows(const Plan& plan, const kit::Batch& batch, const kit::View& logits, int64_t first,
                 int64_t count, std::byte* scratch) {
  const kit::StandardFloatMode float_mode;
  Rows(plan, batch, logits, first, count, scratch).route();
}

}  // namespace

extern const Kernel kKernel{kLanes, select_rows};

}  // namespace moe_router::simd::MOER_ISA
HWY_AFTER_NAMESPACE();
