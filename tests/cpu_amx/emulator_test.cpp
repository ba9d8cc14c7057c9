// The part of the emulator that a CPU with AVX-512's bf16 never reaches, beside that hardware.
#include <doctest/doctest.h>

#include <csignal>
#include <cstdlib>

#include "cases/random.hpp"
#include "cpu_amx/emulator/instruction.hpp"
#include "support/skip.hpp"

namespace moe_router::test {
namespace {

using Vector = std::array<uint32_t, 16>;
using Vectors = std::array<Vector, 4>;

void emulate_next_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  mcontext_t& cpu = static_cast<ucontext_t*>(context)->uc_mcontext;
  cpu.gregs[REG_RIP] += 2;  // the UD2
  if (!amx_emulator::run_dot_product(cpu)) std::abort();
}

// Each form of operand, with `before` in front of each product.
#define MOER_DOT_PRODUCTS(before)                                                    \
  asm volatile(                                                                      \
      "vmovups (%0), %%zmm3; vmovups 64(%0), %%zmm12; vmovups 128(%0), %%zmm29;"     \
      "vmovaps %%zmm3, %%zmm18;" before "vdpbf16ps %%zmm29, %%zmm12, %%zmm3;" before \
      "vdpbf16ps 192(%0), %%zmm29, %%zmm18;" before                                  \
      "vdpbf16ps 8(%0,%1,4)%{1to16%}, %%zmm12, %%zmm18;" before                      \
      "vdpbf16ps 132(%0), %%zmm12, %%zmm3;"                                          \
      "vmovups %%zmm3, (%0); vmovups %%zmm18, 64(%0)"                                \
      :                                                                              \
      : "r"(vectors.data()), "r"(int64_t{40})                                        \
      : "memory", "xmm3", "xmm12", "xmm18", "xmm29")

__attribute__((target("avx512f"))) Vectors dot_products(Vectors vectors, bool emulated) {
  if (emulated) {
    MOER_DOT_PRODUCTS("ud2;");
  } else {
    MOER_DOT_PRODUCTS("");
  }
  return vectors;
}

}  // namespace

TEST_CASE("the emulator's bf16 dot product gives the hardware's result") {
  if (!__builtin_cpu_supports("avx512bf16"))
    return skip("the emulated VDPBF16PS", "this CPU lacks it");
  conformance::Random random(1);
  Vectors vectors{};
  for (Vector& vector : vectors) {
    for (uint32_t& pair : vector) {
      pair = uint32_t{kit::to_bf16(random.normal())} << 16 | kit::to_bf16(random.normal());
    }
  }
  amx_emulator::find_vector_registers();
  struct sigaction action = {}, old = {};
  action.sa_sigaction = emulate_next_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &old);
  const Vectors emulated = dot_products(vectors, true);
  sigaction(SIGILL, &old, nullptr);

  const Vectors real = dot_products(vectors, false);
  for (const int sums : {0, 1}) {
    for (int lane = 0; lane < 16; ++lane) {
      CHECK(std::abs(kit::float_of(emulated[sums][lane]) - kit::float_of(real[sums][lane])) < 1e-5);
    }
  }
}

}  // namespace moe_router::test
