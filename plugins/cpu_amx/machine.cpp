#include "cpu_amx/machine.hpp"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "cpu/gate/router.hpp"
#include "cpu_amx/panel_chunk.hpp"

namespace moe_router::cpu_amx {
namespace {

// AMX's peak is 16 times that of two 512-bit multiply-add units, and loading tiles takes its share.
constexpr MatrixUnit kAmx{.speedup = 8, .is_amx = true};
constexpr MatrixUnit kDotProducts{.speedup = 2, .is_amx = false};

bool cpu_has_amx() {
  constexpr unsigned kAmxBf16AndTiles = 1U << 22 | 1U << 24;  // in EDX of CPUID leaf 7
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kAmxBf16AndTiles) == kAmxBf16AndTiles;
}

// Linux keeps tile registers only for a process that has asked. Older headers lack the names.
bool request_tiles() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Empty if AMX will run. Asking for it changes the whole process, so a router that has no use for
// it goes by the CPU alone.
std::string why_no_amx(std::string_view max_isa, bool wants_tiles, bool wants_onednn) {
  if (!cpu_has_amx()) return "this CPU has no AMX";
  if (max_isa != "amx") return "backend_options.max_isa is " + std::string(max_isa);
  if (!wants_tiles) return {};
  if (!request_tiles()) {
    const std::error_code failure(errno, std::generic_category());
    return "the kernel does not grant AMX (" + failure.message() + ")";
  }
  if (wants_onednn && !OneDnn::get().uses(dnnl_cpu_isa_avx512_core_amx)) {
    return "oneDNN does not use AMX here (see ONEDNN_MAX_CPU_ISA)";
  }
  return {};
}

}  // namespace

Machine inspect_machine(const kit::Device& device, bool automatic) {
  device.allow_only({"max_isa"});
  const simd::Isa isa = simd::choose_isa(device);
  const std::string_view max_isa = device.option("max_isa").value_or("amx");
  const bool wants_onednn = device.may_use(cpu_gate::kGateUses) && !device.exact_gate();
  const bool wants_tiles =
      device.may_use(cpu_gate::kGateUses | MOER_USE_EXPERTS) && !device.exact_gate();
  const std::string no_amx = why_no_amx(max_isa, wants_tiles, wants_onednn);
  if (automatic && !no_amx.empty()) throw Error(MOER_UNAVAILABLE, no_amx);
  if (isa != simd::Isa::kAvx512) {
    const bool held = max_isa == simd::name_of(isa);
    throw Error(MOER_UNAVAILABLE,
                std::string("it needs AMX or AVX-512, and ") +
                    (held ? "backend_options.max_isa is " : "this CPU has only ") +
                    simd::name_of(isa));
  }
  Machine machine{isa, simd::name_of(isa), std::nullopt, {simd::may_use_dot_products(device)}};
  if (wants_tiles && no_amx.empty()) {
    machine.name = "amx";
    machine.experts_units.matrix_unit = multiply_panel_chunk;
    if (wants_onednn) machine.unit = kAmx;
  } else if (wants_onednn && simd::has_fast_dot_products() && !cpu_has_amx() &&
             OneDnn::get().uses(dnnl_cpu_isa_avx512_core_bf16)) {
    // Where there is AMX, oneDNN would take that instead: its limit is one for the whole process.
    machine.unit = kDotProducts;
  }
  return machine;
}

}  // namespace moe_router::cpu_amx
