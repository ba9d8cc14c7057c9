// Makes one process believe that its CPU has AMX. CPUID is made to fault, and is answered in the
// handler of SIGSEGV. The instructions that the CPU lacks are carried out in that of SIGILL.
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "counts.hpp"
#include "instruction.hpp"

#define MOER_INTERPOSED extern "C" __attribute__((visibility("default")))

moe_router::amx_emulator::Counts moer_amx_emulator_counts;

namespace moe_router::amx_emulator {
namespace {

// Older headers lack these names.
constexpr long kGetPermission = 0x1022;      // ARCH_GET_XCOMP_PERM
constexpr long kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
constexpr uint64_t kTileComponents = 3 << 17;

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool let_cpuid_run(bool allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, long{allowed}) == 0;
}

struct CpuidResult {
  unsigned eax, ebx, ecx, edx;
};

// oneDNN takes AMX only from a CPU that also has the other extensions of Sapphire Rapids.
CpuidResult with_amx(CpuidResult real, unsigned leaf, unsigned subleaf) {
  constexpr unsigned kTileLeaf = 0x1D;
  if (leaf == 0) real.eax = std::max(real.eax, kTileLeaf);
  if (leaf == 7 && subleaf == 0) {
    real.eax = std::max(real.eax, 1U);                      // the last subleaf
    real.ecx |= 1U << 11;                                   // AVX512-VNNI
    real.edx |= 1U << 22 | 1U << 23 | 1U << 24 | 1U << 25;  // AMX-BF16, AVX512-FP16, -TILE, -INT8
  }
  if (leaf == 7 && subleaf == 1) return {1U << 4 | 1U << 5, 0, 0, 0};  // AVX-VNNI, AVX512-BF16
  if (leaf == kTileLeaf && subleaf == 0) return {1, 0, 0, 0};          // one palette
  // Eight tiles of 16 rows of 64 bytes.
  if (leaf == kTileLeaf && subleaf == 1) return {1024 << 16 | 8192, 8 << 16 | 64, 16, 0};
  return real;
}

bool run_cpuid(mcontext_t& cpu) {
  const uint8_t* code = code_at(cpu);
  if (code[0] != 0x0F || code[1] != 0xA2) return false;
  const auto leaf = static_cast<unsigned>(cpu.gregs[REG_RAX]);
  const auto subleaf = static_cast<unsigned>(cpu.gregs[REG_RCX]);
  CpuidResult real{};
  let_cpuid_run(true);
  __cpuid_count(leaf, subleaf, real.eax, real.ebx, real.ecx, real.edx);
  let_cpuid_run(false);
  const CpuidResult result = with_amx(real, leaf, subleaf);
  cpu.gregs[REG_RAX] = result.eax;
  cpu.gregs[REG_RBX] = result.ebx;
  cpu.gregs[REG_RCX] = result.ecx;
  cpu.gregs[REG_RDX] = result.edx;
  cpu.gregs[REG_RIP] += 2;
  return true;
}

// Any other fault happens again without a handler, and ends the process as it should.
void on_fault(int number, siginfo_t* info, void* context) {
  mcontext_t& cpu = static_cast<ucontext_t*>(context)->uc_mcontext;
  const bool emulated = number == SIGILL ? run_tile_instruction(cpu) || run_dot_product(cpu)
                                         : info->si_code == SI_KERNEL && run_cpuid(cpu);
  if (!emulated) std::signal(number, SIG_DFL);
}

__attribute__((constructor)) void start() {
  find_vector_registers();
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  for (const int number : {SIGSEGV, SIGILL}) {
    original<decltype(sigaction)>("sigaction")(number, &action, nullptr);
  }
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx512bw") || !let_cpuid_run(false)) {
    std::fputs("amx_emulator: it needs avx512bw and cpuid_fault in /proc/cpuinfo\n", stderr);
    _exit(1);
  }
}

}  // namespace
}  // namespace moe_router::amx_emulator

using namespace moe_router::amx_emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

// Grants the tile registers, as Linux would.
MOER_INTERPOSED long syscall(long number, ...) noexcept {
  std::array<long, 6> arguments{};
  va_list list;
  va_start(list, number);
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  const auto [a, b, c, d, e, f] = arguments;
  if (number == SYS_arch_prctl && static_cast<int>(a) == kRequestPermission) {
    ++moer_amx_emulator_counts.permission_requests;
    return 0;
  }
  if (number == SYS_arch_prctl && static_cast<int>(a) == kGetPermission) {
    *reinterpret_cast<uint64_t*>(b) =  // NOLINT(*-no-int-to-ptr)
        moer_amx_emulator_counts.permission_requests > 0 ? kTileComponents : 0;
    return 0;
  }
  static auto* const next = original<decltype(syscall)>("syscall");
  return next(number, a, b, c, d, e, f);
}

// Keeps the two handlers from crash reporters, such as doctest's and Python's.
MOER_INTERPOSED int sigaction(int number, const struct sigaction* action,
                              struct sigaction* old) noexcept {
  const bool ours = number == SIGSEGV || number == SIGILL;
  return original<decltype(sigaction)>("sigaction")(number, ours ? nullptr : action, old);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
