#pragma once

#include <vector>

#include "moe_router/router.hpp"
#include "support/paths.hpp"
#include "support/refusal.hpp"

namespace moe_router::test {

constexpr const char* kRouting = R"(routing:
  num_experts: 256
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
)";

inline bool same_bits(const moer_routing& left, const moer_routing& right) {
  using Bytes = std::array<std::byte, sizeof(moer_routing)>;
  return __builtin_bit_cast(Bytes, left) == __builtin_bit_cast(Bytes, right);
}

inline moer_routing routing_of(const std::string& yaml) {
  return Config().parse(yaml, "router.yaml").routing();
}

struct Wrong {
  std::string yaml;
  std::string message;  // a part of it
};

inline void check_refused(std::initializer_list<Wrong> cases) {
  for (const Wrong& wrong : cases) {
    check_holds(refusal_of([&] { routing_of(wrong.yaml); }), wrong.message);
  }
}

}  // namespace moe_router::test
