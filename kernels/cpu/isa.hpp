// The instruction sets that CPU kernels are compiled for, and the choice among them.
#pragma once

#include "moe_router/kit/backend.hpp"

namespace moe_router::simd {

enum class Isa { kScalar, kSse4, kAvx2, kAvx512, kNeon };

const char* name_of(Isa isa);

// The best one that this CPU has, held to `backend_options.max_isa`.
Isa choose_isa(const kit::Device& device);

// AVX-512's bf16 dot product has been measured to beat f32 multiply-adds only on AMD's CPUs.
bool has_fast_dot_products();

// The same, held to `backend_options.max_isa`.
bool may_use_dot_products(const kit::Device& device);

}  // namespace moe_router::simd

// MOER_DECLARE_PER_ISA(declaration) declares something in each instruction set's namespace, below
// the current one. MOER_FOR_ISA(isa, name) is then the address of that set's `name`.
#define MOER_DECLARE_PER_ISA(...) \
  namespace scalar {              \
  __VA_ARGS__;                    \
  }                               \
  namespace sse4 {                \
  __VA_ARGS__;                    \
  }                               \
  namespace avx2 {                \
  __VA_ARGS__;                    \
  }                               \
  namespace avx512 {              \
  __VA_ARGS__;                    \
  }                               \
  namespace neon {                \
  __VA_ARGS__;                    \
  }
#if defined(__x86_64__)
#define MOER_FOR_ISA(isa, name)                              \
  ((isa) == ::moe_router::simd::Isa::kAvx512 ? &avx512::name \
   : (isa) == ::moe_router::simd::Isa::kAvx2 ? &avx2::name   \
   : (isa) == ::moe_router::simd::Isa::kSse4 ? &sse4::name   \
                                             : &scalar::name)
#elif defined(__aarch64__)
#define MOER_FOR_ISA(isa, name) \
  ((isa) == ::moe_router::simd::Isa::kNeon ? &neon::name : &scalar::name)
#else
#define MOER_FOR_ISA(isa, name) (static_cast<void>(isa), &scalar::name)
#endif
