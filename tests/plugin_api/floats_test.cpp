// The kit's 16-bit conversions, on every 16-bit value, against the formats' definitions.
#include "moe_router/kit/floats.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <initializer_list>

#include "moe_router/kit/exact.hpp"

using namespace moe_router::kit;

namespace {

struct Format {
  int fraction_bits;
  int bias;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  [[nodiscard]] int infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  // Of a positive pattern. Infinity counts as the next power of two, as it does in rounding.
  [[nodiscard]] double value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  }
};

constexpr Format kBf16{7, 127, [](uint16_t bits) { return from_bf16(bits); },
                       [](float value) { return to_bf16(value); }};
constexpr Format kF16{10, 15, [](uint16_t bits) { return from_f16(bits); },
                      [](float value) { return to_f16(value); }};

}  // namespace

TEST_CASE("widening bf16 and f16 is exact") {
  for (const Format& format : {kBf16, kF16}) {
    int wrong = 0;
    for (int bits = 0; bits <= 0xFFFF; ++bits) {
      const int magnitude = bits & 0x7FFF;
      const float got = format.widen(bits);
      const double want = magnitude < format.infinity() ? format.value(magnitude) : INFINITY;
      const bool right = magnitude > format.infinity()
                             ? std::isnan(got)
                             : std::abs(got) == want && std::signbit(got) == (bits > 0x7FFF);
      wrong += right ? 0 : 1;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("narrowing rounds to nearest even, at each value and on both sides of each midpoint") {
  for (const Format& format : {kBf16, kF16}) {
    int wrong = 0;
    const auto expect = [&](float value, int bits) {
      wrong += format.narrow(value) == bits && format.narrow(-value) == (bits | 0x8000) ? 0 : 1;
    };
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto middle = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      expect(static_cast<float>(format.value(bits)), bits);
      expect(std::nextafter(middle, 0.0F), bits);
      expect(middle, bits + bits % 2);
      expect(std::nextafter(middle, INFINITY), bits + 1);
    }
    expect(kHighest, format.infinity());
    expect(INFINITY, format.infinity());
    CHECK(wrong == 0);
    for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFC00000U}) {
      CHECK(std::isnan(format.widen(format.narrow(float_of(nan)))));
    }
  }
}

TEST_CASE("ordered_bits orders as floats do, with -0 equal to +0") {
  uint32_t previous = 0;
  for (const float key :
       {-INFINITY, kLowest, -1.0F, -1e-45F, 0.0F, 1e-45F, 1.0F, kHighest, INFINITY}) {
    CHECK(ordered_bits(key) > previous);
    previous = ordered_bits(key);
  }
  CHECK(ordered_bits(-0.0F) == ordered_bits(0.0F));
}

TEST_CASE("ordered_sum keeps 32 partial sums and folds them by halves") {
  // 2^24 absorbs a lone 1, so the sum shows whether two ones met before they met it.
  const auto ones_meet_first = [](int first, int second) {
    return ordered_sum(96, [=](int i) {
             return i == 0 ? 0x1p24F : i == first || i == second ? 1.0F : 0.0F;
           }) > 0x1p24F;
  };
  CHECK(ones_meet_first(16, 48));
  CHECK(ones_meet_first(8, 24));
  CHECK(ones_meet_first(1, 3));
  CHECK_FALSE(ones_meet_first(32, 64));
  CHECK_FALSE(ones_meet_first(8, 16));
  CHECK_FALSE(ones_meet_first(2, 3));
}
