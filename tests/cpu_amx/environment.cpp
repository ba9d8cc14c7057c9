#include "cpu_amx/environment.hpp"

#include <dlfcn.h>
#include <doctest/doctest.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/paths.hpp"
#include "support/process.hpp"

namespace moe_router::test {
namespace {

// Linux lists a flag only if it supports the feature too.
bool cpu_has(const std::string& flag) { return contains(read_file("/proc/cpuinfo"), " " + flag); }

}  // namespace

bool has_avx512() { return cpu_has("avx512bw"); }
bool has_fast_dot_products() { return cpu_has("AuthenticAMD") && cpu_has("avx512_bf16"); }
bool has_amx() { return cpu_has("amx_bf16"); }
bool can_run_amx() { return has_amx() || (has_avx512() && cpu_has("cpuid_fault")); }

Environment on_amx(Environment environment) {
  if (has_amx()) return environment;
  environment.push_back("LD_PRELOAD=" MOER_AMX_EMULATOR);
  environment.push_back("ASAN_OPTIONS=verify_asan_link_order=0");
  return environment;
}

std::string run_child(const std::string& name, const Environment& environment) {
  const Finished child = run(
      {std::filesystem::read_symlink("/proc/self/exe"), "--no-skip", "--test-case=child: " + name},
      environment);
  REQUIRE_MESSAGE(child.exit_code == 0, child.out, child.err);
  REQUIRE_MESSAGE(contains(child.out, " 1 passed"), child.out);
  return child.out;
}

const amx_emulator::Counts* emulator_counts() {
  return static_cast<amx_emulator::Counts*>(dlsym(RTLD_DEFAULT, "moer_amx_emulator_counts"));
}

bool was_granted_amx() {
  constexpr int kGetPermission = 0x1022;  // ARCH_GET_XCOMP_PERM
  constexpr uint64_t kTileData = 1 << 18;
  uint64_t granted = 0;
  REQUIRE(syscall(SYS_arch_prctl, kGetPermission, &granted) == 0);
  return (granted & kTileData) != 0;
}

bool is_mapped(std::string_view name) { return contains(read_file("/proc/self/maps"), name); }

}  // namespace moe_router::test
