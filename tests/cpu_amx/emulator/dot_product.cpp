// VDPBF16PS, for a CPU without AVX-512's bf16. Every CPU with AMX has it, so oneDNN counts on it.
#include <cpuid.h>

#include "instruction.hpp"

namespace moe_router::amx_emulator {
namespace {

constexpr int kLanes = 16;
using Vector = std::array<uint32_t, kLanes>;

// XSAVE keeps a vector register in up to three components.
struct Component {
  int number, first_register, first_byte, bytes_each;
  unsigned offset;
};
constexpr int kRegistersEach = 16;
constexpr int kPresentComponentsAt = 512;
std::array<Component, 4> components{{{1, 0, 0, 16, 160},   // XMM0-15
                                     {2, 0, 16, 16, 0},    // the upper halves of YMM0-15
                                     {6, 0, 32, 32, 0},    // the upper halves of ZMM0-15
                                     {7, 16, 0, 64, 0}}};  // ZMM16-31

// Calls copy(saved bytes, offset in the vector, size) for each part of a register.
template <class Copy>
void for_each_part(mcontext_t& cpu, int number, const Copy& copy) {
  auto* area = reinterpret_cast<uint8_t*>(cpu.fpregs);
  uint8_t& present = area[kPresentComponentsAt];
  for (const Component& part : components) {
    const int index = number - part.first_register;
    if (index < 0 || index >= kRegistersEach) continue;
    // A component that was all zeros may not have been written.
    if ((present >> part.number & 1) == 0) {
      std::memset(area + part.offset, 0, kRegistersEach * part.bytes_each);
      present |= 1 << part.number;
    }
    copy(area + part.offset + index * part.bytes_each, part.first_byte, part.bytes_each);
  }
}

Vector read(mcontext_t& cpu, int number) {
  Vector vector{};
  for_each_part(cpu, number, [&](const uint8_t* saved, int first, int size) {
    std::memcpy(&vector[first / 4], saved, size);
  });
  return vector;
}

void write(mcontext_t& cpu, int number, const Vector& vector) {
  for_each_part(cpu, number, [&](uint8_t* saved, int first, int size) {
    std::memcpy(saved, &vector[first / 4], size);
  });
}

// EVEX stores the high bits of register numbers inverted.
int unless_set(uint8_t byte, int bit, int value) { return (byte >> bit & 1) != 0 ? 0 : value; }

}  // namespace

void find_vector_registers() {
  for (Component& part : components) {
    unsigned size = 0, unused_c = 0, unused_d = 0;
    if (part.offset == 0) __cpuid_count(0xD, part.number, size, part.offset, unused_c, unused_d);
  }
}

bool run_dot_product(mcontext_t& cpu) {
  const uint8_t* code = code_at(cpu);
  const bool is_dot_product =
      code[0] == 0x62 && (code[1] & 7) == 2 && (code[2] & 3) == 2 && code[4] == 0x52;
  const bool is_whole_and_unmasked = is_dot_product && (code[3] & 0xE7) == 0x40;
  if (!is_whole_and_unmasked) return false;

  const bool broadcasts = (code[3] & 0x10) != 0;
  const Operands operands(cpu, code + 5, code[1], broadcasts ? 4 : sizeof(Vector));
  const int target = operands.reg() | unless_set(code[1], 7, 8) | unless_set(code[1], 4, 16);
  const Vector left = read(cpu, (~code[2] >> 3 & 15) | unless_set(code[3], 3, 16));
  Vector right{};
  if (operands.in_memory()) {
    std::memcpy(right.data(), operands.address(), broadcasts ? 4 : sizeof(Vector));
    if (broadcasts) right.fill(uint32_t{right[0]});
  } else {
    right = read(cpu, operands.rm() | unless_set(code[1], 5, 8) | unless_set(code[1], 6, 16));
  }

  Vector sums = read(cpu, target);
  for (int lane = 0; lane < kLanes; ++lane) {
    float sum = kit::float_of(sums[lane]);
    sum += flushed(left[lane] >> 16) * flushed(right[lane] >> 16);
    sum += flushed(left[lane]) * flushed(right[lane]);
    sums[lane] = kit::bits_of(sum);
  }
  write(cpu, target, sums);
  operands.step_over(cpu);
  return true;
}

}  // namespace moe_router::amx_emulator
