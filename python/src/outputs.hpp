// The one rule for what a call returns, for real and fake tensors alike.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "moe_router/types.h"

namespace moe_router::python {

struct Output {
  const moer_tensor* moer_route_args::*slot;
  moer_dtype dtype;
  int64_t width;
  bool per_token;  // a matrix with a row per token, or else a vector of counts that start at 0
};

class Outputs {
 public:
  static constexpr size_t kMax = 6;

  // The weights, the ids, and then what the comma-separated list `emit` names.
  Outputs(const moer_routing& routing, std::string_view emit, bool i64_ids);

  [[nodiscard]] std::span<const Output> list() const { return {outputs_.data(), count_}; }

 private:
  std::array<Output, kMax> outputs_;
  size_t count_ = 0;
};

}  // namespace moe_router::python
