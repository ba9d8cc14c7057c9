// libFuzzer's entry point. scripts/fuzz names the reader in MOER_FUZZ_TARGET.
#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#include "targets.hpp"

namespace {

auto chosen_target() {
  const char* name = std::getenv("MOER_FUZZ_TARGET");
  for (const auto& target : moe_router::test::kFuzzTargets) {
    if (name != nullptr && target.name == name) return target.run;
  }
  throw std::invalid_argument("MOER_FUZZ_TARGET names no reader");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto run = chosen_target();
  run({reinterpret_cast<const char*>(data), size});
  return 0;
}
