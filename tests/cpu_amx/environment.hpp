// What this machine has, found without asking the plugin, and child processes that have AMX.
#pragma once

#include "cpu_amx/emulator/counts.hpp"
#include "cpu_gate/checks.hpp"

namespace moe_router::test {

bool has_avx512();
bool has_fast_dot_products();
bool has_amx();
// In hardware, or under the emulator.
bool can_run_amx();
constexpr const char* kNoAmx =
    "this CPU has neither AMX nor, to emulate it, AVX-512 and cpuid_fault";

using Environment = std::vector<std::string>;
constexpr const char* kVerbose = "ONEDNN_VERBOSE=1";

// Adds the emulator unless the CPU has AMX.
Environment on_amx(Environment environment = {});

// Runs one of the "child:" cases in a new process, and returns what it printed.
std::string run_child(const std::string& name, const Environment& environment = {});

// Null unless this process runs under the emulator.
const amx_emulator::Counts* emulator_counts();
bool was_granted_amx();
bool is_mapped(std::string_view name);

inline bool contains(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

inline CpuPlugin cpu_amx(const conformance::BackendOptions& options = {}) {
  return CpuPlugin(shipped_plugin("cpu_amx"), options);
}

}  // namespace moe_router::test
