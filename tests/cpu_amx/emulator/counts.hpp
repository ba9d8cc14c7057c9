// What a test can learn from the emulator, by dlsym.
#pragma once

#include <atomic>
#include <cstdint>

namespace moe_router::amx_emulator {

struct Counts {
  std::atomic<int64_t> permission_requests;  // arch_prctl(ARCH_REQ_XCOMP_PERM)
  std::atomic<int64_t> tile_products;        // TDPBF16PS
};

}  // namespace moe_router::amx_emulator

extern "C" __attribute__((visibility("default")))
moe_router::amx_emulator::Counts moer_amx_emulator_counts;
