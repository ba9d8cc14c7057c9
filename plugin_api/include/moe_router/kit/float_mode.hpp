// The CPU's floating-point mode.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace moe_router::kit {

// While it lives, this thread rounds to nearest even, keeps subnormals and traps nothing.
class StandardFloatMode {
 public:
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  StandardFloatMode() noexcept : saved_(read()) {
    if (differs()) write(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1F80;  // MXCSR at power-on
  static constexpr uint64_t kStatusFlags = 0x3F;
  static uint64_t read() noexcept { return _mm_getcsr(); }
  static void write(uint64_t mode) noexcept { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kStandard = 0;  // FPCR at process start
  static constexpr uint64_t kStatusFlags = 0;
  static uint64_t read() noexcept {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) noexcept {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#endif
  [[nodiscard]] bool differs() const noexcept { return (saved_ & ~kStatusFlags) != kStandard; }

  uint64_t saved_;
#else
  StandardFloatMode() noexcept {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace moe_router::kit
