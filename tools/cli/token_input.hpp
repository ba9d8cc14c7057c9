// An input file's logits or hidden_states, which may be of any size. They go straight from the file
// to the backend's memory, and never through a Case.
#pragma once

#include "checkpoint/safetensors.hpp"
#include "moe_router/router.hpp"

namespace moe_router::cli {

class TokenInput {
 public:
  // `args` have that tensor's type and shape, and point to this object afterwards.
  TokenInput(const Router& router, const checkpoint::SafetensorsFile& file, moer_route_args& args);
  TokenInput(const TokenInput&) = delete;
  TokenInput& operator=(const TokenInput&) = delete;

  static bool takes(std::string_view name) { return name == "logits" || name == "hidden_states"; }

 private:
  const checkpoint::TensorEntry& entry_;
  DeviceBuffer buffer_;
  moer_tensor view_;
};

}  // namespace moe_router::cli
