#include "inputs.hpp"

#include <cstring>
#include <limits>
#include <random>

#include "moe_router/kit/floats.hpp"

namespace moe_router::bench {

Inputs::Inputs(const moer_routing& routing, moer_dtype type, Kind kind)
    : dtype(type),
      row_bytes(routing.num_experts * kit::size_of(type)),
      logits(kPoolRows * row_bytes) {
  const int experts = routing.num_experts;
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  const auto logit = [&](int expert) {
    switch (kind) {
      case Kind::kEqualKeys: return 0.3F;
      case Kind::kAscendingKeys:
        return 8.0F * static_cast<float>(expert) / static_cast<float>(experts) - 4;
      case Kind::kNanRows: return std::numeric_limits<float>::quiet_NaN();
      default: return normal(random);
    }
  };
  for (int64_t i = 0; i < kPoolRows * experts; ++i) {
    const float wide = logit(static_cast<int>(i % experts));
    const uint16_t narrow = kit::to_bf16(wide);
    if (dtype == MOER_F32) {
      std::memcpy(&logits[i * sizeof(wide)], &wide, sizeof(wide));
    } else {
      std::memcpy(&logits[i * sizeof(narrow)], &narrow, sizeof(narrow));
    }
  }

  bias.resize(routing.use_correction_bias != 0 ? experts : 0);
  if (kind == Kind::kEqualKeys || kind == Kind::kAscendingKeys) return;
  for (float& value : bias) {
    value = kind == Kind::kCloseBias ? 7 + 0.1F * normal(random) : 0.05F * normal(random);
  }
}

}  // namespace moe_router::bench
