// The entry points, which choose the loops for a weight's type and a block's size.
#include "cpu/gemm/gemm.hpp"
#include "cpu/gemm/packed_row.hpp"
#include "cpu/gemm/small_m.hpp"
#include "cpu/gemm/small_m_transposed.hpp"
#include "cpu/gemm/stream.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {
namespace {

// With a few rows, which one tile takes whole, each panel is read from end to end.
bool streams_panels(const Panels& weight, const Block& block) {
  return kLanes == 16 && weight.width > kLanes && block.m > 1 && block.m <= 4;
}

// Each chunk of A serves every panel, and each chunk of a panel every row. Meanwhile the next of
// each is prefetched. It gives up, and returns false, where dot products could change a bit.
template <class B, class A>
bool multiply_packed_block(const Panels& weight, const Block& block) {
  auto* staged = reinterpret_cast<A*>(block.scratch);
  const auto chunk = [&](int64_t n, int64_t k) {
    return weight.panel_of(n) + bytes_of<B>(k * weight.width);
  };
  Runs runs;
  set_unscaled(runs);
  for (int64_t k = 0; k < block.k; k += kChunk) {
    const int64_t depth = stage(block, k, std::min<int64_t>(kChunk, block.k - k), staged);
    if constexpr (!std::is_same_v<A, float>) {
      if (holds_tiny(staged, block.m, depth * sizeof(A), kChunk * sizeof(A))) return false;
    }
    runs.depth = depth;
    Upcoming upcoming{{}, fetching_a(block, k, round_up(block.end_n - block.first_n, kLanes))};
    for (int64_t n = block.first_n; n < block.end_n; n += weight.width) {
      const bool is_last = n + weight.width >= block.end_n;
      const std::byte* next =
          is_last ? chunk(block.first_n, k + depth) : chunk(n + weight.width, k);
      if (streams_panels(weight, block)) {
        for (const std::byte* page = chunk(n, k); page < next; page += kPageBytes) {
          __builtin_prefetch(page + kLeadBytes + kPageLead, 0, 2);
        }
        next = chunk(n, k) + kLeadBytes;
      }
      upcoming.weight = {next, bytes_of<B>(kChunk), bytes_of<B>(kChunk), block.m * depth};
      Operands<B, A> in{staged,      chunk(n, k),    weight.width, &runs,
                        block.c + n, block.c_stride, &upcoming};
      multiply_rows(in, block.m, round_up(std::min(weight.width, block.end_n - n), kLanes));
    }
  }
  return true;
}

// A tile of fewer sums has too few chains to hide their latency.
bool suits_tiles(const Panels& weight, const Block& block) {
  return block.m > 1 && block.m * weight.width >= kChains / 2 * kLanes;
}

template <class B>
void multiply_packed_floats(const Panels& weight, const Block& block) {
  block.clear_c();
  if (suits_tiles(weight, block)) {
    multiply_packed_block<B, float>(weight, block);
  } else {
    for (int64_t row = 0; row < block.m; ++row) multiply_packed_row<B>(weight, block, row);
  }
}

void multiply_panels(const Panels& weight, const Block& block) {
#if HWY_TARGET == HWY_AVX3
  if (weight.is_swapped) {
    if (block.a.dtype == MOER_BF16 && !weight.holds_tiny && suits_tiles(weight, block)) {
      block.clear_c();
      if (multiply_packed_block<SwappedBf16, SwappedBf16>(weight, block)) return;
    }
    return multiply_packed_floats<SwappedBf16>(weight, block);
  }
#endif
  with_element(weight.dtype,
               [&]<class B>(const B*) HWY_ATTR { multiply_packed_floats<B>(weight, block); });
}

void multiply_packed(const Panels& weight, const Block& whole) {
  const int64_t step = streams_panels(weight, whole) ? weight.width : weight.padded_n;
  for (Block block = whole; block.first_n < whole.end_n; block.first_n = block.end_n) {
    block.end_n = std::min(block.first_n + step, whole.end_n);
    multiply_panels(weight, block);
  }
}

// For all of the weight's outputs, the first of which is at `c`.
template <class Element, class A>
void multiply(const Weight& weight, const Block& block, float* c, const Weight* next) {
  if (suits_small_m<Element, A>(weight, block.m)) {
    return multiply_small_m<Element, A>(weight, block, c, next);
  }
  if constexpr (!kIsQuantized<Element>) {
    if (suits_small_m_transposed<Element>(weight, block.m)) {
      return multiply_small_m_transposed<Element, A>(weight, block, c, next);
    }
  }
  Stream<Element, A>(weight, block).multiply(c, next);
}

// Whether it gave the bits of multiply-adds. Otherwise C is to be cleared again.
bool try_dot_products([[maybe_unused]] const Weight& weight, [[maybe_unused]] const Block& block) {
#if HWY_TARGET == HWY_AVX3
  return Stream<Bf16, SwappedBf16>(weight, block).multiply<true>(block.c + block.first_n, nullptr);
#else
  return false;
#endif
}

void multiply_in_place(const Weight& weight, const Block& whole, bool dot_products) {
  dot_products = dot_products && weight.dtype == MOER_BF16 && whole.a.dtype == MOER_BF16 &&
                 whole.m > kMostRows<Bf16, float>;
  for (Block block = whole; block.first_n < whole.end_n; block.first_n = block.end_n) {
    block.end_n = std::min(block.first_n + kBlockOutputs, whole.end_n);
    const Weight part = weight.slice(block.first_n, block.end_n);
    block.clear_c();
    if (dot_products) {
      if (try_dot_products(part, block)) continue;
      block.clear_c();
    }
    with_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
      multiply<Element, float>(part, block, block.c + block.first_n, nullptr);
    });
  }
}

void multiply_streamed(const Weight& weight, const Block& block, const Weight* next,
                       const Bf16Units& units) {
  block.clear_c();
  with_weight_element(weight.dtype, [&]<class Element>(const Element*) HWY_ATTR {
    if constexpr (kTarget == HWY_AVX3 && (kIsQuantized<Element> || std::is_same_v<Element, Bf16>)) {
      // From here on the unit saves more multiply-adds than it costs to feed, by a count of both.
      constexpr int64_t kMinUnitRows = kIsQuantized<Element> ? 9 : 5;
      if (block.a.dtype == MOER_BF16 && units.matrix_unit != nullptr && block.m >= kMinUnitRows) {
        Stream<Element, Bf16>(weight, block, units).multiply(block.c, next);
        return;
      }
      if (block.a.dtype == MOER_BF16 && units.dot_products) {
        return multiply<Element, SwappedBf16>(weight, block, block.c, next);
      }
    }
    multiply<Element, float>(weight, block, block.c, next);
  });
}

void pack_bf16(const Weight& weight, int64_t n, int64_t width, int64_t k, int64_t depth,
               std::byte* panel) {
  Prefetcher none;
  transpose_panel<Bf16, Bf16>(weight, n, width / kLanes, k, depth, panel, width, none);
}

}  // namespace

extern const Kernel kKernel{.lanes = kLanes,
                            .tile_rows = kTileRows<float>,
                            .fuses = kTarget != HWY_SCALAR && kTarget != HWY_SSE4,
                            .multiply_packed = multiply_packed,
                            .multiply_in_place = multiply_in_place,
                            .multiply_streamed = multiply_streamed,
                            .pack_bf16 = pack_bf16};

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
