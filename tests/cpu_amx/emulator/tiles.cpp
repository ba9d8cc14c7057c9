// The tile registers, and the instructions of AMX-TILE and AMX-BF16.
#include "counts.hpp"
#include "instruction.hpp"

namespace moe_router::amx_emulator {
namespace {

constexpr int kTiles = 8;
constexpr int kMaxRows = 16;
constexpr int kMaxWords = 16;  // of 32 bits, in a row

// As LDTILECFG reads it.
struct Configuration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(Configuration) == 64);

struct Tile {
  uint32_t words[kMaxRows][kMaxWords];
};

// Static TLS, since a signal handler must not allocate.
__attribute__((tls_model("initial-exec"))) thread_local struct Registers {
  Configuration shape;
  Tile tiles[kTiles];
} registers;

bool is_configured(int tile) {
  return tile < kTiles && registers.shape.palette == 1 && registers.shape.rows[tile] != 0;
}

bool configure(const Operands& operands) {
  registers = {};
  if (!operands.in_memory()) return true;  // TILERELEASE
  std::memcpy(&registers.shape, operands.address(), sizeof(Configuration));
  for (int tile = 0; tile < kTiles; ++tile) {
    if (registers.shape.rows[tile] > kMaxRows) return false;
    if (registers.shape.row_bytes[tile] > kMaxWords * 4) return false;
  }
  return registers.shape.palette <= 1;
}

bool zero(int tile) {
  registers.tiles[tile] = {};
  return is_configured(tile);
}

bool load(const Operands& operands) {
  const int tile = operands.reg();
  if (!zero(tile)) return false;
  for (int row = 0; row < registers.shape.rows[tile]; ++row) {
    std::memcpy(registers.tiles[tile].words[row], operands.address(row),
                registers.shape.row_bytes[tile]);
  }
  return true;
}

bool store(const Operands& operands) {
  const int tile = operands.reg();
  if (!is_configured(tile)) return false;
  for (int row = 0; row < registers.shape.rows[tile]; ++row) {
    std::memcpy(operands.address(row), registers.tiles[tile].words[row],
                registers.shape.row_bytes[tile]);
  }
  return true;
}

// sums += left x right, where each word of `left` and `right` holds two bf16 numbers.
bool multiply(int sums, int left, int right) {
  const Configuration& shape = registers.shape;
  if (!is_configured(sums) || !is_configured(left) || !is_configured(right) ||
      shape.rows[sums] != shape.rows[left] || shape.row_bytes[sums] != shape.row_bytes[right] ||
      shape.row_bytes[left] != 4 * shape.rows[right]) {
    return false;
  }
  ++moer_amx_emulator_counts.tile_products;
  for (int row = 0; row < shape.rows[sums]; ++row) {
    float even[kMaxWords] = {}, odd[kMaxWords] = {};
    for (int k = 0; k < shape.rows[right]; ++k) {
      const uint32_t a = registers.tiles[left].words[row][k];
      for (int column = 0; column < kMaxWords; ++column) {
        const uint32_t b = registers.tiles[right].words[k][column];
        even[column] += flushed(a) * flushed(b);
        odd[column] += flushed(a >> 16) * flushed(b >> 16);
      }
    }
    for (int column = 0; column < shape.row_bytes[sums] / 4; ++column) {
      uint32_t& sum = registers.tiles[sums].words[row][column];
      sum = kit::bits_of(kit::float_of(sum) + (even[column] + odd[column]));
    }
  }
  return true;
}

// An opcode of map 0F38, and the legacy prefix that VEX.pp stands for.
enum Prefix { kNone, k66, kF3, kF2 };
constexpr int key(int opcode, int prefix) { return opcode << 2 | prefix; }

bool run(const uint8_t* code, const Operands& operands) {
  switch (key(code[3], code[2] & 3)) {
    case key(0x49, kNone): return configure(operands);  // LDTILECFG, TILERELEASE
    case key(0x49, k66):                                // STTILECFG
      std::memcpy(operands.address(), &registers.shape, sizeof(Configuration));
      return true;
    case key(0x49, kF2): return zero(operands.reg());  // TILEZERO
    case key(0x4B, kF2):                               // TILELOADD
    case key(0x4B, k66): return load(operands);        // TILELOADDT1
    case key(0x4B, kF3): return store(operands);       // TILESTORED
    case key(0x5C, kF3):                               // TDPBF16PS
      return multiply(operands.reg(), operands.rm(), ~code[2] >> 3 & 15);
    default: return false;
  }
}

}  // namespace

bool run_tile_instruction(mcontext_t& cpu) {
  const uint8_t* code = code_at(cpu);
  const bool is_vex_0f38 = code[0] == 0xC4 && (code[1] & 31) == 2;
  if (!is_vex_0f38) return false;
  const Operands operands(cpu, code + 4, code[1]);
  if (!run(code, operands)) return false;
  operands.step_over(cpu);
  return true;
}

}  // namespace moe_router::amx_emulator
