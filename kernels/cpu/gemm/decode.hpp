// The decoders. Each turns a vector of quantized words into vectors of bf16 pairs, in the order of
// K. bf16 holds every FP8, FP4 and int4 value exactly, and scales are applied to the sums.
#pragma once

#include <array>
#include <bit>

#include "cpu/gemm/elements.hpp"

HWY_BEFORE_NAMESPACE();
namespace moe_router::gemm::MOER_ISA {

template <class Element>
using Pairs = Ints[kPerWord<Element> / 2];

constexpr uint16_t top_half(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

// The bf16 number that a code of a quantized type stands for.
constexpr uint16_t bf16_of(moer_dtype dtype, unsigned code) {
  if (dtype == MOER_INT4X2) return top_half(static_cast<float>(code) - 8);
  const bool is_fp8 = dtype == MOER_F8_E4M3;
  if (is_fp8 && code % 128 == 127) return kit::kNanBits >> 16;
  // E4M3 and E2M1: a sign, an exponent whose 0 is subnormal, and a mantissa.
  const unsigned sign = is_fp8 ? 128 : 8, one = is_fp8 ? 8 : 2;
  const float least = is_fp8 ? 0x1p-9F : 0.5F;
  const unsigned exponent = code % sign / one, mantissa = code % one;
  const unsigned steps = exponent == 0 ? mantissa : (one + mantissa) << (exponent - 1);
  return top_half(static_cast<float>(steps) * (code < sign ? least : -least));
}

template <class Entry, size_t kSize, class Rule>
constexpr std::array<Entry, kSize> table_of(const Rule& rule) {
  std::array<Entry, kSize> table{};
  for (unsigned i = 0; i < kSize; ++i) table[i] = static_cast<Entry>(rule(i));
  return table;
}

// The first kCount numbers of a type, from bit kShift on. A 4-bit type's repeat.
template <moer_dtype kDtype, class Entry, size_t kCount, int kShift = 0>
alignas(kCacheLine) constexpr auto kValues = table_of<Entry, kCount>([](unsigned code) {
  return bf16_of(kDtype, kDtype == MOER_F8_E4M3 ? code : code % 16) >> kShift;
});

template <class Entry, size_t kCount, int kShift = 0>
const std::array<Entry, kCount>& nibble_values(moer_dtype dtype) {
  return dtype == MOER_FP4X2 ? kValues<MOER_FP4X2, Entry, kCount, kShift>
                             : kValues<MOER_INT4X2, Entry, kCount, kShift>;
}

// What a quantized weight is decoded to, beside a staged A.
template <class A>
using PairFor = std::conditional_t<std::is_same_v<A, float>, Bf16, A>;

// `Pair` is Bf16 or SwappedBf16. A decoder is made from the weight's type.
template <class Element, class Pair>
struct Decoder;

#if HWY_TARGET == HWY_SCALAR
template <class Element>
struct Decoder<Element, Bf16> {
  static constexpr unsigned kCodes = 1U << kBits<Element>;

  explicit Decoder(moer_dtype dtype)
      : values(dtype == MOER_F8_E4M3 ? kValues<MOER_F8_E4M3, uint16_t, 256>.data()
                                     : nibble_values<uint16_t, 16>(dtype).data()) {}

  MOER_INLINE void operator()(Ints words, Pairs<Element>& pairs) const {
    auto codes = static_cast<uint32_t>(words.raw);
    for (Ints& pair : pairs) {
      const uint32_t first = values[codes % kCodes], second = values[codes / kCodes % kCodes];
      pair = hn::Set(kInts, static_cast<int32_t>(first | second << 16));
      codes /= kCodes * kCodes;
    }
  }

  const uint16_t* values;
};
#else
// Byte shuffles work within 16 bytes, which are four words.
using ByteTable = std::array<uint8_t, 16>;

MOER_INLINE Bytes in_each_block(const ByteTable& table) {
  return hn::LoadDup128(kBytes, table.data());
}

// The 16 bf16 numbers of each block, from their low and high bytes, as two vectors of pairs.
MOER_INLINE void join_bytes(Bytes low, Bytes high, Ints* pairs) {
  pairs[0] = hn::BitCast(kInts, hn::InterleaveLower(kBytes, low, high));
  pairs[1] = hn::BitCast(kInts, hn::InterleaveUpper(kBytes, low, high));
}

// FP4 and int4 look each byte of the result up.
template <>
struct Decoder<Nibble, Bf16> {
  // Each word's first byte, then each one's second, and so on.
  alignas(16) static constexpr ByteTable kByPair = table_of<uint8_t, 16>([](unsigned i) {
    return i % 4 * 4 + i / 4;
  });

  explicit Decoder(moer_dtype dtype)
      : low(nibble_values<uint8_t, 16>(dtype)), high(nibble_values<uint8_t, 16, 8>(dtype)) {}

  MOER_INLINE void operator()(Ints words, Pairs<Nibble>& pairs) const {
    const Bytes bytes = hn::TableLookupBytes(hn::BitCast(kBytes, words), in_each_block(kByPair));
    const Bytes first = hn::And(bytes, hn::Set(kBytes, 15)), second = hn::ShiftRight<4>(bytes);
    look_up(hn::InterleaveLower(kBytes, first, second), pairs);
    look_up(hn::InterleaveUpper(kBytes, first, second), pairs + 2);
  }

  MOER_INLINE void look_up(Bytes codes, Ints* pairs) const {
    join_bytes(hn::TableLookupBytes(in_each_block(low), codes),
               hn::TableLookupBytes(in_each_block(high), codes), pairs);
  }

  const ByteTable &low, &high;
};

// Each word's first two bytes, then each one's last two.
template <bool kSwapped>
alignas(16) constexpr ByteTable kFp8ByPair = table_of<uint8_t, 16>([](unsigned i) {
  return i % 8 / 2 * 4 + i / 8 * 2 + (i + kSwapped) % 2;
});

// FP8 moves its bits into place, which is right for normal numbers. A table mends the others: the
// magnitudes 127 (NaN) and 0 to 7, which adding 1 brings together.
template <>
struct Decoder<Fp8, Bf16> {
  static constexpr unsigned kExponentShift = (127 - 7) << 7;
  static constexpr auto kWrongBits = [](unsigned index) {
    const unsigned magnitude = (index + 127) % 128;
    return bf16_of(MOER_F8_E4M3, magnitude) ^ ((magnitude << 4) + kExponentShift);
  };
  alignas(16) static constexpr ByteTable kWrongLow = table_of<uint8_t, 16>(kWrongBits);
  alignas(16) static constexpr ByteTable kWrongHigh = table_of<uint8_t, 16>([](unsigned index) {
    return kWrongBits(index) >> 8;
  });

  explicit Decoder(moer_dtype /*dtype*/) {}

  MOER_INLINE void operator()(Ints words, Pairs<Fp8>& pairs) const {
    const Bytes codes =
        hn::TableLookupBytes(hn::BitCast(kBytes, words), in_each_block(kFp8ByPair<false>));
    const Bytes seven_bits = hn::Set(kBytes, 0x7F);
    Bytes index = hn::And(hn::Add(codes, hn::Set(kBytes, 1)), seven_bits);
    // Arm looks 0 up past the table. x86 does so where the top bit is set, and reads four bits.
    if constexpr (HWY_ARCH_X86) index = hn::SaturatedAdd(index, hn::Set(kBytes, 0x70));
    const Bytes exponent = hn::And(hn::ShiftRight<4>(codes), hn::Set(kBytes, 7));
    const Bytes high = hn::Or(hn::Add(exponent, hn::Set(kBytes, kExponentShift >> 8)),
                              hn::AndNot(seven_bits, codes));
    join_bytes(
        hn::Xor(hn::ShiftLeft<4>(codes), hn::TableLookupBytesOr0(in_each_block(kWrongLow), index)),
        hn::Xor(high, hn::TableLookupBytesOr0(in_each_block(kWrongHigh), index)), pairs);
  }
};
#endif

#if HWY_TARGET == HWY_AVX3
// These two run only beside vdpbf16ps, and so on CPUs with VBMI. This Highway has no target with
// both, hence the assembly.

template <>
struct Decoder<Nibble, SwappedBf16> {
  // vpermw reads five bits, the fifth of which belongs to another code.
  explicit Decoder(moer_dtype dtype) : values(nibble_values<uint16_t, 32>(dtype).data()) {}

  MOER_INLINE void operator()(Ints words, Pairs<Nibble>& pairs) const {
    // For each half of two words, the bit at which its first code starts.
    constexpr int64_t kFirstBits = 0x0020'0024'0000'0004, kNextPair = 0x0008'0008'0008'0008;
    MOER_UNROLL for (int pair = 0; pair < 4; ++pair) {
      __m512i codes;
      asm("vpmultishiftqb %2, %1, %0"
          : "=v"(codes)
          : "v"(_mm512_set1_epi64(kFirstBits + pair * kNextPair)), "v"(words.raw));
      pairs[pair].raw = _mm512_permutexvar_epi16(codes, load_words(values).raw);
    }
  }

  const uint16_t* values;
};

template <>
struct Decoder<Fp8, SwappedBf16> {
  explicit Decoder(moer_dtype /*dtype*/) {}

  MOER_INLINE void operator()(Ints words, Pairs<Fp8>& pairs) const {
    const Bytes codes =
        hn::TableLookupBytes(hn::BitCast(kBytes, words), in_each_block(kFp8ByPair<true>));
    join_bytes(look_up(kValues<MOER_F8_E4M3, uint8_t, 128>, codes),
               hn::OrAnd(look_up(kValues<MOER_F8_E4M3, uint8_t, 128, 8>, codes), codes,
                         hn::Set(kBytes, 0x80)),
               pairs);
  }

  static MOER_INLINE Bytes look_up(const std::array<uint8_t, 128>& table, Bytes codes) {
    asm("vpermi2b %2, %1, %0"
        : "+v"(codes.raw)
        : "v"(load_words(table.data()).raw), "v"(load_words(table.data() + 64).raw));
    return codes;
  }
};
#endif

}  // namespace moe_router::gemm::MOER_ISA
HWY_AFTER_NAMESPACE();
