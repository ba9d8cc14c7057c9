// The options for the seeded input of `route --random` and `bench`.
#pragma once

#include "command.hpp"
#include "moe_router/router.hpp"
#include "tensors.hpp"

namespace moe_router::cli {

constexpr int64_t kMaxRandomTokens = int64_t{1} << 31;

struct RandomInput {
  int64_t hidden = 0;    // 0 for logits
  moer_dtype dtype = 0;  // 0 for bf16
  int64_t seed = -1;     // -1 for 0

  Options options();
  [[nodiscard]] bool any_given() const { return hidden != 0 || dtype != 0 || seed >= 0; }
  [[nodiscard]] moer_dtype type() const { return dtype != 0 ? dtype : MOER_BF16; }

  // Typical inputs, with the tensors of the config's layer where its weights are there.
  [[nodiscard]] Case make(const Config& config, int64_t tokens) const;
};

}  // namespace moe_router::cli
