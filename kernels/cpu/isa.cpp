#include "cpu/isa.hpp"

#include <array>

namespace moe_router::simd {
namespace {

struct Ceiling {
  std::string_view name;
  Isa isa;
};

#if defined(__x86_64__)
// The last two serve only GEMMs, and the rest stops at AVX-512.
constexpr std::array kCeilings{
    Ceiling{"scalar", Isa::kScalar},      Ceiling{"sse4", Isa::kSse4},
    Ceiling{"avx2", Isa::kAvx2},          Ceiling{"avx512", Isa::kAvx512},
    Ceiling{"avx512_bf16", Isa::kAvx512}, Ceiling{"amx", Isa::kAvx512}};

// Each test lists what Highway's target enables. The builtin also asks whether the system saves
// the registers. Every CPU with AVX2 and FMA has F16C, which clang's builtin cannot name.
Isa best_isa() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("popcnt")) return Isa::kScalar;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return Isa::kSse4;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
}
#elif defined(__aarch64__)
constexpr std::array kCeilings{Ceiling{"scalar", Isa::kScalar}, Ceiling{"neon", Isa::kNeon}};
Isa best_isa() { return Isa::kNeon; }
#else
constexpr std::array kCeilings{Ceiling{"scalar", Isa::kScalar}};
Isa best_isa() { return Isa::kScalar; }
#endif

}  // namespace

const char* name_of(Isa isa) {
  return std::ranges::find(kCeilings, isa, &Ceiling::isa)->name.data();
}

Isa choose_isa(const kit::Device& device) {
  const auto asked = device.option("max_isa");
  if (!asked) return best_isa();
  std::string wanted;
  for (const Ceiling& ceiling : kCeilings) {
    if (ceiling.name == *asked) return std::min(ceiling.isa, best_isa());
    wanted.append(wanted.empty() ? "" : ", ").append(ceiling.name);
  }
  throw Error(MOER_INVALID_ARGUMENT, "backend_options.max_isa is " + std::string(*asked) +
                                         ", wanted one of " + wanted + " on this kind of CPU");
}

bool has_fast_dot_products() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

bool may_use_dot_products(const kit::Device& device) {
  return choose_isa(device) == Isa::kAvx512 && device.option("max_isa") != "avx512" &&
         has_fast_dot_products();
}

}  // namespace moe_router::simd
