// Random numbers that are the same with every compiler and standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>

namespace moe_router::conformance {

// Draw at most once in an expression, or inside braces: C++ leaves other orders open.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = bits(); }

  // Steele, Lea and Flood's SplitMix64.
  uint64_t bits() {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBU;
    return mixed ^ (mixed >> 31);
  }

  // Both ends included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % static_cast<uint64_t>(high - low + 1));
  }

  // From 1 to `high`, with each power of two about as likely as the next.
  int64_t up_to(int64_t high) {
    const int64_t limit = high >> between(0, std::ilogb(static_cast<double>(high)));
    return between(limit / 2 + 1, limit);
  }

  bool percent(int chance) { return between(0, 99) < chance; }

  float uniform() { return static_cast<float>(bits() >> 40) * 0x1p-24F; }

  // Close to N(0, 1): a sum of uniform numbers needs no function that libraries round differently.
  float normal() {
    double sum = 0;
    for (int i = 0; i < 2; ++i) {
      const uint64_t word = bits();
      for (int part = 0; part < 3; ++part) sum += static_cast<double>(word >> 21 * part & 0x1FFFFF);
    }
    return static_cast<float>((sum * 0x1p-21 - 3) * 1.4142135623730951);
  }

  float power_of_two(int low, int high) {
    return std::ldexp(1.0F, static_cast<int>(between(low, high)));
  }

  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[between(0, static_cast<int64_t>(values.size()) - 1)];
  }

 private:
  uint64_t state_;
};

}  // namespace moe_router::conformance
