// Decodes the operands of a trapped x86-64 instruction.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstring>

#include "moe_router/kit/floats.hpp"

namespace moe_router::amx_emulator {

// Each carries out the instruction at RIP and steps over it, or returns false as hardware would
// raise #UD: for an instruction that it does not know, or for operands that don't fit.
bool run_tile_instruction(mcontext_t& cpu);
bool run_dot_product(mcontext_t& cpu);

// Where the kernel saves AVX's and AVX-512's registers. It asks CPUID, so call it outside a
// handler.
void find_vector_registers();

// The bf16 instructions take a subnormal number as zero.
inline float flushed(uint16_t bf16) {
  return kit::from_bf16((bf16 & 0x7F80) == 0 ? bf16 & 0x8000 : bf16);
}

inline const uint8_t* code_at(const mcontext_t& cpu) {
  return reinterpret_cast<const uint8_t*>(cpu.gregs[REG_RIP]);  // NOLINT(*-no-int-to-ptr)
}

// What follows the opcode: the ModRM byte, then perhaps a SIB byte and a displacement.
class Operands {
 public:
  // `prefix` is the byte after C4 or 62, whose inverted bits X and B extend the register numbers.
  // EVEX counts a one-byte displacement in `displacement_unit`s.
  Operands(const mcontext_t& cpu, const uint8_t* modrm, uint8_t prefix, int displacement_unit = 1)
      : mod_(*modrm >> 6), reg_(*modrm >> 3 & 7), rm_(*modrm & 7), end_(modrm + 1) {
    if (!in_memory()) return;
    int base = rm_;
    if (rm_ == 4) {
      const uint8_t sib = *end_++;
      const int index = (sib >> 3 & 7) | ((prefix & 0x40) != 0 ? 0 : 8);
      if (index != 4) index_ = general_register(cpu, index) * (1 << (sib >> 6));
      base = sib & 7;
    }
    const bool has_base = mod_ != 0 || base != 5;
    if (has_base) base_ = general_register(cpu, base | ((prefix & 0x20) != 0 ? 0 : 8));
    if (mod_ == 1) base_ += static_cast<int8_t>(*end_++) * displacement_unit;
    if (mod_ == 2 || !has_base) {
      int32_t displacement = 0;
      std::memcpy(&displacement, end_, sizeof(displacement));
      end_ += sizeof(displacement);
      base_ += displacement;
    }
    if (mod_ == 0 && rm_ == 5) base_ += reinterpret_cast<greg_t>(end_);  // relative to RIP
  }

  [[nodiscard]] bool in_memory() const { return mod_ != 3; }
  [[nodiscard]] int reg() const { return reg_; }
  [[nodiscard]] int rm() const { return rm_; }

  // Tile loads and stores take the scaled index as a stride, and ask for each row in turn.
  [[nodiscard]] void* address(int row = 1) const {
    return reinterpret_cast<void*>(base_ + row * index_);  // NOLINT(*-no-int-to-ptr)
  }

  void step_over(mcontext_t& cpu) const { cpu.gregs[REG_RIP] = reinterpret_cast<greg_t>(end_); }

 private:
  static greg_t general_register(const mcontext_t& cpu, int number) {
    constexpr std::array kSlots{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
    return cpu.gregs[kSlots[number]];
  }

  int mod_, reg_, rm_;
  const uint8_t* end_;
  greg_t base_ = 0, index_ = 0;
};

}  // namespace moe_router::amx_emulator
