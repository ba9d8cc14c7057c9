// The options for the seeded input of `route --random` and `bench`.
#pragma once

#include "command.hpp"
#include "moe_router/router.hpp"
#include "tensors.hpp"

namespace moe_router::cli {

constexpr int64_t kMaxRandomTokens = int64_t{1} << 31;

struct RandomInput {
  int64_t hidden = 0;  // 0 for logits
  moer_dtype dtype = MOER_BF16;
  int64_t seed = 0;

  Options options();

  // Typical inputs, with the tensors of the config's layer where its weights are there.
  [[nodiscard]] Case make(const Config& config, int64_t tokens) const;
};

}  // namespace moe_router::cli
