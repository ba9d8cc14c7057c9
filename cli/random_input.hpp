// Seeded inputs for `route --random` and `bench`.
#pragma once

#include "batch.hpp"
#include "command.hpp"

namespace moe_router::cli {

constexpr int64_t kMaxRandomTokens = int64_t{1} << 31;

struct RandomInput {
  int64_t hidden = 0;  // 0 for logits
  std::string dtype;   // empty for bf16
  int64_t seed = -1;   // -1 for 0

  Options options();
  [[nodiscard]] bool any_given() const { return hidden != 0 || !dtype.empty() || seed >= 0; }

  // Adds rows of N(0, 1) and whatever else `inputs` lacks: a bias of N(0, 0.05), a gate that gives
  // logits of N(0, 1), and token ids for a token table.
  void fill(Tensors& inputs, const moer_routing& routing, int64_t tokens) const;
};

// Such as "bf16 logits".
std::string describe_rows(const Tensors& inputs);

}  // namespace moe_router::cli
