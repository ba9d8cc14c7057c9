// GEMM for a small M and a weight in place. Reading the weight bounds it, so a few of its rows are
// read from end to end, and each of their cache lines is transposed, decoded and multiplied
// straight from the registers. Meanwhile the lines that follow are prefetched.
#pragma once

#include "cpu/gemm/decode.hpp"
#include "cpu/gemm/gemv_avx2.hpp"
#include "cpu/gemm/gemv_dot.hpp"
#include "cpu/gemm/scales.hpp"
#include "cpu/gemm/stage.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

constexpr int kLineWords = kCacheLine / sizeof(int32_t);

// Above this many rows, tiles are quicker: they load less for each multiply-add.
template <class Element, class A>
constexpr int kMostRows = kLanes < 8 && !HWY_ARCH_ARM_A64 ? 1
                          : !std::is_same_v<A, float>     ? 24
                          : kIsQuantized<Element>         ? 4
                          : kLanes == 16                  ? 16 / kPerWord<Element>
                                                          : 4;

template <class Element, class A>
bool suits_small_m(const Weight& weight, int64_t m) {
  const bool is_rare = std::is_same_v<Element, Fp8> && run_depth(weight) == 16;
  return m <= kMostRows<Element, A> && !weight.k_stride && !is_rare;
}

// Each add_word adds the inputs of one vector of words to every row's sum.
template <class Element, int kRows>
MOER_INLINE void add_word(const float* a, Ints word, Floats (&sums)[kRows]) {
  MOER_UNROLL for (int k = 0; k < kPerWord<Element>; ++k) {
    const Floats weights = weights_in<Element>(word, k);
    MOER_UNROLL for (int row = 0; row < kRows; ++row) {
      pin(sums[row] = hn::MulAdd(hn::Set(kFloats, a[row * kChunk + k]), weights, sums[row]));
    }
  }
}

#if HWY_TARGET == HWY_AVX3
template <class Element, int kRows>
MOER_INLINE void add_word(const SwappedBf16* a, Ints word, Floats (&sums)[kRows]) {
  if constexpr (std::is_same_v<Element, Bf16>) word = swap_halves(word);
  MOER_UNROLL for (int row = 0; row < kRows; ++row) {
    const auto& pair = *reinterpret_cast<const SwappedBf16(*)[2]>(a + row * kChunk);
    __m512 sum = sums[row].raw;
    asm volatile("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(word.raw), "m"(pair));
    sums[row].raw = sum;
  }
}
#endif

// What to prefetch while a few rows of the weight are read side by side.
struct RowsAhead {
  const std::byte *near, *next;  // the rows in which the lead starts, and those that follow
  const std::byte* far;          // rows at least kPageLead ahead
  int64_t lead, length, stride;  // in bytes
  bool in_order;  // of memory: the rows are adjacent, and `next` is fetched from first to last

  // For the line at byte `at` of each of kOutputs rows.
  template <int kOutputs>
  MOER_INLINE void fetch(int64_t at) const {
    const std::byte* line = at + lead < length ? near + (at + lead) : next + (at + lead - length);
    if (in_order) line = next + at * kOutputs;
    const int64_t apart = in_order ? kCacheLine : stride;
    MOER_UNROLL for (int i = 0; i < kOutputs; ++i, line += apart) {
      __builtin_prefetch(line);
      asm("" : "+r"(line));  // or GCC keeps every row's address, and spills them
    }
    __builtin_prefetch(far + static_cast<uint64_t>(at) / kCacheLine % kOutputs * stride + at, 0, 2);
  }
};

// kRows rows of A by kOutputs rows of the weight. A is staged as [chunk][row][input].
template <int kRows, class Element, class A, int kRunDepth>
class SmallM {
 public:
  // A lone float row needs more chains than one vector of outputs has.
  static constexpr int kVectors =
      kIsQuantized<Element> ? 1 : std::clamp(16 / kLanes / ((kRows + 1) / 2), 1, 4);
  static constexpr int kOutputs = kVectors * kLanes;

  // Adds inputs `first` to `end` - 1 of the outputs from `n` on to `c`, which is at output `n`.
  static HWY_NOINLINE void multiply(const Weight& weight, const Block& block, int64_t n,
                                    int64_t first, int64_t end, float* c, const RowsAhead ahead) {
    WeightRows<Element, kOutputs> rows(weight, n);
    const auto* staged = reinterpret_cast<const A*>(block.scratch);
    const int vectors = std::min<int64_t>(kVectors, divide_up(weight.n - n, kLanes));
    Floats totals[kVectors][kRows];
    clear(totals);
    if (first > 0) {
      for_each_total(totals, vectors, block, c,
                     [](Floats& total, float* at) MOER_LAMBDA { total = load_floats(at); });
    }
    if constexpr (kIsQuantized<Element>) {
      const Decoder<Element, PairFor<A> > decode(weight.dtype);
      for (int64_t k = first; k < end;) {
        const int64_t depth = std::min(kScaledDepth, round_up(end - k, kLineDepth));
        alignas(kCacheLine) float scales[kScaledDepth / kRunDepth * kLanes];
        load_scales(weight, n, k, depth, scales, kLanes);
        const float* scale = scales;
        MOER_NO_UNROLL for (const int64_t last = k + depth; k < last; k += kLineDepth) {
          Ints words[kVectors][kLineWords];
          load_line(rows, k, words);
          const int64_t at = k - first;
          ahead.fetch<kOutputs>(bytes_of<Element>(at));
          add_runs(decode, staged + (at & -kChunk) * kRows + (at & (kChunk - 1)), words[0], scale,
                   totals[0]);
        }
      }
    } else {
      for (int64_t chunk = first; chunk < end; chunk += kChunk, staged += kRows * kChunk) {
        Floats sums[kVectors][kRows];
        clear(sums);
        const int64_t depth = std::min<int64_t>(kChunk, end - chunk);
        MOER_NO_UNROLL for (int64_t k = 0; k < depth; k += kLineDepth) {
          Ints words[kVectors][kLineWords];
          load_line(rows, chunk + k, words);
          if (!std::is_same_v<Element, F16> || k % (2 * kLineDepth) == 0) {
            ahead.fetch<kOutputs>(bytes_of<Element>(chunk + k - first));
          }
          add_line(staged + k, words, sums);
        }
        MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
          MOER_UNROLL for (int row = 0; row < kRows; ++row) {
            totals[v][row] = hn::Add(totals[v][row], sums[v][row]);
          }
        }
      }
    }
    for_each_total(totals, vectors, block, c,
                   [](Floats& total, float* at) MOER_LAMBDA { hn::StoreU(total, kFloats, at); });
  }

 private:
  static constexpr int kLineDepth = kLineWords * kPerWord<Element>;

  // Unrolled, a line's words stay in registers. With more rows that gains nothing.
  static constexpr bool kUnrolls =
      kRows <= (kIsQuantized<Element> || !std::is_same_v<A, float> ? 4 : 16);

  template <class Visit>
  static MOER_INLINE void for_each_total(Floats (&totals)[kVectors][kRows], int vectors,
                                         const Block& block, float* c, const Visit& visit) {
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
      MOER_UNROLL for (int row = 0; row < kRows; ++row) {
        if (v < vectors && row < block.m)
          visit(totals[v][row], c + row * block.c_stride + v * kLanes);
      }
    }
  }

  // Rows are often a multiple of 4 KiB apart, and so share a set of the L1 cache. Each line is
  // therefore read whole before the next vector's.
  static MOER_INLINE void load_line(WeightRows<Element, kOutputs>& rows, int64_t k,
                                    Ints (&words)[kVectors][kLineWords]) {
    MOER_UNROLL for (int v = 0; v < kVectors; ++v) {
      MOER_UNROLL for (int i = 0; i < kLineWords; i += kStripWords<Element>) {
        Strip<Element> strip;
        rows.load(v, k + i * kPerWord<Element>, strip);
        MOER_UNROLL for (int j = 0; j < kStripWords<Element>; ++j) words[v][i + j] = strip[j];
      }
    }
  }

  static MOER_INLINE void add_line(const A* a, const Ints (&words)[kVectors][kLineWords],
                                   Floats (&sums)[kVectors][kRows]) {
    constexpr int kStep = kUnrolls ? kLineWords : 2;
    MOER_NO_UNROLL for (int first = 0; first < kLineWords; first += kStep) {
      MOER_UNROLL for (int i = 0; i < kStep * kVectors; ++i) {
        const int word = (kUnrolls ? 0 : first) + i / kVectors, v = i % kVectors;
        add_word<Element>(a + word * kPerWord<Element>, words[v][word], sums[v]);
      }
    }
  }

  // Sums a line's runs side by side, as many as it takes to hide their latency.
  static MOER_INLINE void add_runs(const Decoder<Element, PairFor<A> >& decode, const A* a,
                                   const Ints (&words)[kLineWords], const float*& scale,
                                   Floats (&totals)[kRows]) {
    constexpr int kRuns = kLineDepth / kRunDepth, kRunWords = kLineWords / kRuns;
    constexpr int kTogether = std::min(kRuns, kRows <= 2 ? 4 : kRows <= 8 ? 2 : 1);
    MOER_NO_UNROLL for (int first = 0; first < kRuns; first += kTogether) {
      Floats sums[kTogether][kRows];
      clear(sums);
      constexpr int kStep = kUnrolls ? kRunWords : 1;
      MOER_NO_UNROLL for (int done = 0; done < kRunWords; done += kStep) {
        MOER_UNROLL for (int i = 0; i < kStep * kTogether; ++i) {
          const int run = i % kTogether;
          const int word = ((kTogether == kRuns ? 0 : first) + run) * kRunWords +
                           (kUnrolls ? 0 : done) + i / kTogether;
          Pairs<Element> pairs;
          decode(words[word], pairs);
          MOER_UNROLL for (int pair = 0; pair < kPerWord<Element> / 2; ++pair) {
            add_word<PairFor<A> >(a + word * kPerWord<Element> + 2 * pair, pairs[pair], sums[run]);
          }
        }
      }
      MOER_UNROLL for (int run = 0; run < kTogether; ++run, scale += kLanes) {
        MOER_UNROLL for (int row = 0; row < kRows; ++row) {
          totals[row] = hn::MulAdd(sums[run][row], hn::Load(kFloats, scale), totals[row]);
        }
      }
    }
  }
};

// Zeros stand in for the rows from M to kRows, and for the inputs from K to a whole line.
template <int kRows, class A>
void stage_chunks(const Block& block, int64_t first, int64_t end) {
  auto* staged = reinterpret_cast<A*>(block.scratch);
  for (int64_t k = first; k < end; k += kChunk, staged += kRows * kChunk) {
    const int64_t count = std::min<int64_t>(kChunk, end - k);
    const int64_t staged_rows = count == kChunk ? block.m : 0;
    std::memset(staged + staged_rows * kChunk, 0, (kRows - staged_rows) * kChunk * sizeof(A));
    stage(block, k, count, staged);
  }
}

template <int kRows, class Element, class A, int kRunDepth>
void multiply_outputs(const Weight& weight, const Block& block, float* c, const Weight* next) {
  using Kernel = SmallM<kRows, Element, A, kRunDepth>;
  constexpr int64_t kStagedDepth =
      kMaxStagedFloats * sizeof(float) / sizeof(A) / kRows / kChunk * kChunk;
  Prefetcher scales = next ? fetching_scales(*next, weight.n) : Prefetcher();
  const int64_t depth = round_up(divide_up(weight.k, divide_up(weight.k, kStagedDepth)), kChunk);
  int64_t done = 0;
  // That kernel reads no indexed rows, and prefetches nothing of a next weight.
  if (kRows == 1 && next == nullptr && block.a_rows == nullptr) {
    done = multiply_whole_spans<Element>(weight, block, c);
  }
  for (int64_t first = done; first < weight.k; first += depth) {
    const int64_t end = std::min(first + depth, weight.k);
    stage_chunks<kRows, A>(block, first, end);
    // The stream goes on with the next inputs of these outputs, and then with the next weight.
    const auto rows_at = [&](int64_t n) {
      if (n < weight.n) return weight.row(n) + bytes_of<Element>(first);
      if (end < weight.k) return weight.row(n - weight.n) + bytes_of<Element>(end);
      return next != nullptr ? next->row(n - weight.n) : weight.row(n - Kernel::kOutputs);
    };
    const auto length = static_cast<uint32_t>(round_up(bytes_of<Element>(end - first), kCacheLine));
    constexpr uint32_t kRowLead = kLeadBytes / 16;
    const int64_t near = kRowLead / length * Kernel::kOutputs;
    const int64_t far =
        near + (1 + uint32_t{kPageLead} / Kernel::kOutputs / length) * Kernel::kOutputs;
    // Measured: short rows, which share pages, come a twentieth sooner so.
    const bool in_order = kIsQuantized<Element> && weight.n_stride == length && length <= 2048;
    for (int64_t n = 0; n < weight.n; n += Kernel::kOutputs) {
      Kernel::multiply(weight, block, n, first, end, c + n,
                       {rows_at(n + near), rows_at(n + near + Kernel::kOutputs), rows_at(n + far),
                        kRowLead % length, length, weight.n_stride, in_order});
      if (first == 0) scales.advance(Kernel::kOutputs);
    }
  }
}

// For a weight that suits_small_m. The rows are padded to the next count that has a kernel.
template <class Element, class A, int kRows = 1>
void multiply_small_m(const Weight& weight, const Block& block, float* c, const Weight* next) {
  if constexpr (kRows < kMostRows<Element, A>) {
    constexpr int kMore =
        std::is_same_v<A, float> ? kRows + std::min(kRows, 4) : kRows + (kRows < 4 ? 1 : 2);
    // Two rows take several vectors of outputs, which a narrow weight would leave idle.
    const bool idles = kRows == 2 && kLanes < 16 && !kIsQuantized<Element> && weight.n <= kLanes;
    if (block.m > kRows || idles)
      return multiply_small_m<Element, A, kMore>(weight, block, c, next);
  }
  if constexpr (std::is_same_v<Element, Bf16> && std::is_same_v<A, SwappedBf16> && kRows <= 2) {
    if (const DotGemv<kRows> gemv(weight, block); gemv.suits()) return gemv.multiply(c, next);
  }
  if constexpr (std::is_same_v<Element, Nibble>) {
    if (run_depth(weight) == 16)
      return multiply_outputs<kRows, Element, A, 16>(weight, block, c, next);
  }
  multiply_outputs<kRows, Element, A, kIsQuantized<Element> ? 32 : kChunk>(weight, block, c, next);
}

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
